import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Deque;
import java.util.concurrent.CountDownLatch;
import java.util.stream.Collectors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicInteger;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.barriers.DistributedBarrier;
import org.apache.curator.framework.recipes.barriers.DistributedDoubleBarrier;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.leader.LeaderSelector;
import org.apache.curator.framework.recipes.leader.LeaderSelectorListenerAdapter;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.framework.recipes.locks.Revoker;
import org.apache.curator.framework.recipes.nodes.GroupMember;
import org.apache.curator.framework.recipes.nodes.PersistentNode;
import org.apache.curator.framework.recipes.queue.BlockingQueueConsumer;
import org.apache.curator.framework.recipes.queue.DistributedDelayQueue;
import org.apache.curator.framework.recipes.queue.DistributedPriorityQueue;
import org.apache.curator.framework.recipes.queue.DistributedQueue;
import org.apache.curator.framework.recipes.queue.QueueBuilder;
import org.apache.curator.framework.recipes.queue.QueueSerializer;
import org.apache.curator.framework.recipes.shared.SharedCount;
import org.apache.curator.retry.RetryNTimes;
import org.apache.curator.x.discovery.ServiceDiscovery;
import org.apache.curator.x.discovery.ServiceDiscoveryBuilder;
import org.apache.curator.x.discovery.ServiceInstance;
import org.apache.zookeeper.CreateMode;

/** Runs one Curator recipe per input line, and prints one response line. */
public class CuratorPeer {
    static final RetryNTimes RETRY_POLICY = new RetryNTimes(10, 100);
    static CuratorFramework client;
    static final Deque<AutoCloseable> resources = new ArrayDeque<>();
    static GroupMember member;
    static CuratorCache cache;
    static BlockingQueueConsumer<String> consumer;

    public static void main(String[] args) throws Exception {
        client = CuratorFrameworkFactory.newClient(args[0], RETRY_POLICY);
        client.start();
        client.blockUntilConnected();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            System.out.println(handleCommand(line.split(" ")));
        }
        System.exit(0);
    }

    static String handleCommand(String[] args) throws Exception {
        switch (args[0]) {
            case "read":
                return acquireLock(new InterProcessReadWriteLock(client, args[1]).readLock(), args);
            case "write":
                return acquireLock(new InterProcessReadWriteLock(client, args[1]).writeLock(), args);
            case "mutex":
                return acquireLock(new InterProcessMutex(client, args[1]), args);
            case "semaphore-mutex":
                return acquireLock(new InterProcessSemaphoreMutex(client, args[1]), args);
            case "select":
                CountDownLatch elected = new CountDownLatch(1);
                LeaderSelector selector = new LeaderSelector(client, args[1], new LeaderSelectorListenerAdapter() {
                    public void takeLeadership(CuratorFramework client) throws InterruptedException {
                        elected.countDown();
                        Thread.currentThread().join();
                    }
                });
                selector.start();
                elected.await();
                return retainResource(selector);
            case "permit":
                InterProcessSemaphoreV2 semaphore =
                        new InterProcessSemaphoreV2(client, args[1], Integer.parseInt(args[3]));
                Lease lease = semaphore.acquire(Long.parseLong(args[2]), MILLISECONDS);
                return lease == null ? "timeout" : retainResource(lease);
            case "campaign":
                LeaderLatch latch = new LeaderLatch(client, args[1], "curator");
                latch.start();
                if (latch.await(Long.parseLong(args[2]), MILLISECONDS)) {
                    return retainResource(latch);
                }
                latch.close();
                return "timeout";
            case "leader":
                return new LeaderLatch(client, args[1]).getLeader().getId();
            case "join":
                member = new GroupMember(client, args[1], "curator", "java".getBytes(UTF_8));
                member.start();
                return retainResource(member);
            case "members":
                return member.getCurrentMembers().entrySet().stream()
                        .map(entry -> entry.getKey() + "=" + new String(entry.getValue(), UTF_8))
                        .sorted()
                        .collect(Collectors.joining(" "));
            case "register":
                PersistentNode node =
                        new PersistentNode(client, CreateMode.EPHEMERAL, false, args[1], "java".getBytes(UTF_8));
                node.start();
                node.waitForInitialCreate(30_000, MILLISECONDS);
                return retainResource(node);
            case "cache":
                cache = CuratorCache.build(client, args[1]);
                cache.start();
                return retainResource(cache);
            case "tree":
                return cache.stream()
                        .map(entry -> entry.getPath() + "=" + new String(entry.getData(), UTF_8))
                        .sorted()
                        .collect(Collectors.joining(" "));
            case "release":
                resources.pop().close();
                return "released";
            case "multi-lock":
                return acquireLock(new InterProcessMultiLock(client, Arrays.asList(args[1].split(","))), args);
            case "revoke":
                Revoker.attemptRevoke(client, args[1]);
                return "asked";
            case "until-revoked":
                CountDownLatch revoked = new CountDownLatch(1);
                InterProcessMutex revocable = new InterProcessMutex(client, args[1]);
                revocable.makeRevocable(lock -> revoked.countDown());
                revocable.acquire();
                System.out.println("granted");
                revoked.await();
                revocable.release();
                return "revoked";
            case "swap-compressed":
                byte[] previousData = client.getData().decompressed().forPath(args[1]);
                client.setData().compressed().forPath(args[1], args[2].getBytes(UTF_8));
                return new String(previousData, UTF_8);
            case "add-long":
                DistributedAtomicLong longCounter = new DistributedAtomicLong(client, args[1], RETRY_POLICY);
                return "" + longCounter.add(Long.valueOf(args[2])).postValue();
            case "add-int":
                DistributedAtomicInteger intCounter = new DistributedAtomicInteger(client, args[1], RETRY_POLICY);
                return "" + intCounter.add(Integer.valueOf(args[2])).postValue();
            case "shared-count":
                try (SharedCount count = new SharedCount(client, args[1], 0)) {
                    count.start();
                    int previousCount = count.getCount();
                    count.setCount(Integer.parseInt(args[2]));
                    return "" + previousCount;
                }
            case "set-barrier":
                new DistributedBarrier(client, args[1]).setBarrier();
                return "set";
            case "remove-barrier":
                new DistributedBarrier(client, args[1]).removeBarrier();
                return "removed";
            case "await-barrier":
                DistributedBarrier singleBarrier = new DistributedBarrier(client, args[1]);
                return singleBarrier.waitOnBarrier(Long.parseLong(args[2]), MILLISECONDS) ? "open" : "timeout";
            case "enter":
                DistributedDoubleBarrier barrier =
                        new DistributedDoubleBarrier(client, args[1], Integer.parseInt(args[2]));
                barrier.enter();
                resources.push(barrier::leave);
                return "inside";
            case "leave":
                resources.pop().close();
                return "left";
            case "put":
            case "put-priority":
            case "put-delayed":
                QueueBuilder<String> builder = QueueBuilder.builder(client, null, new StringSerializer(), args[1]);
                return putItems(builder.putInBackground(false), args);
            case "consume":
                consumer = new BlockingQueueConsumer<>((source, state) -> {});
                DistributedQueue<String> queue = QueueBuilder.builder(client, consumer, new StringSerializer(), args[1])
                        .lockPath(args[2])
                        .buildQueue();
                queue.start();
                return consumer.take();
            case "consume-next":
                return consumer.take();
            case "announce":
                Details details = new Details();
                details.zone = "b";
                ServiceDiscovery<Details> discovery = startDiscovery(args[1]);
                discovery.registerService(
                        ServiceInstance.<Details>builder().name(args[2]).id("java").port(9090)
                                .payload(details).build());
                return retainResource(discovery);
            case "instances":
                return startDiscovery(args[1]).queryForInstances(args[2]).stream()
                        .map(entry -> entry.getId() + ":" + entry.getPort()
                                + ":" + entry.isEnabled() + ":" + entry.getPayload().zone)
                        .sorted()
                        .collect(Collectors.joining(" "));
            default:
                throw new IllegalArgumentException(args[0]);
        }
    }

    public static class Details {
        public String zone;
    }

    static ServiceDiscovery<Details> startDiscovery(String base) throws Exception {
        ServiceDiscovery<Details> discovery =
                ServiceDiscoveryBuilder.builder(Details.class).client(client).basePath(base).build();
        discovery.start();
        return discovery;
    }

    static class StringSerializer implements QueueSerializer<String> {
        public byte[] serialize(String text) {
            return text.getBytes(UTF_8);
        }

        public String deserialize(byte[] bytes) {
            return new String(bytes, UTF_8);
        }
    }

    static String putItems(QueueBuilder<String> builder, String[] args) throws Exception {
        if (args[0].equals("put-priority")) {
            DistributedPriorityQueue<String> queue = builder.buildPriorityQueue(0);
            queue.start();
            queue.put(args[2], Integer.parseInt(args[3]));
        } else if (args[0].equals("put-delayed")) {
            DistributedDelayQueue<String> queue = builder.buildDelayQueue();
            queue.start();
            queue.put(args[2], Long.parseLong(args[3]));
        } else {
            DistributedQueue<String> queue = builder.buildQueue();
            queue.start();
            queue.putMulti(new ArrayDeque<>(Arrays.asList(args[2].split(",")))::poll);
        }
        return "put";
    }

    static String acquireLock(InterProcessLock lock, String[] args) throws Exception {
        return lock.acquire(Long.parseLong(args[2]), MILLISECONDS) ? retainResource(lock::release) : "timeout";
    }

    static String retainResource(AutoCloseable resource) {
        resources.push(resource);
        return "granted";
    }
}
