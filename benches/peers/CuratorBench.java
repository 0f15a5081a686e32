import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.api.transaction.CuratorOp;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.barriers.DistributedBarrier;
import org.apache.curator.framework.recipes.barriers.DistributedDoubleBarrier;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.cache.CuratorCacheListener;
import org.apache.curator.framework.recipes.cache.DefaultTreeCacheSelector;
import org.apache.curator.framework.recipes.cache.NodeCache;
import org.apache.curator.framework.recipes.cache.TreeCache;
import org.apache.curator.framework.recipes.cache.TreeCacheEvent;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Revoker;
import org.apache.curator.framework.recipes.nodes.PersistentNode;
import org.apache.curator.framework.recipes.queue.DistributedQueue;
import org.apache.curator.framework.recipes.queue.QueueBuilder;
import org.apache.curator.framework.recipes.queue.QueueConsumer;
import org.apache.curator.framework.recipes.queue.QueueSerializer;
import org.apache.curator.framework.recipes.watch.PersistentWatcher;
import org.apache.curator.framework.state.ConnectionState;
import org.apache.curator.retry.RetryNTimes;
import org.apache.curator.x.discovery.ServiceCache;
import org.apache.curator.x.discovery.ServiceDiscovery;
import org.apache.curator.x.discovery.ServiceDiscoveryBuilder;
import org.apache.curator.x.discovery.ServiceInstance;
import org.apache.curator.x.discovery.ServiceType;
import org.apache.curator.x.discovery.details.JsonInstanceSerializer;
import org.apache.curator.x.discovery.details.ServiceCacheListener;
import org.apache.zookeeper.CreateMode;

/** The Curator driver of the benchmark. It reads one job per line; benches/compare/job.rs has the format. */
@SuppressWarnings("deprecation")
public class CuratorBench {
    static final int PERMITS = 3;
    static final int RANDOM_KEY_COUNT = 10_000;
    static final int MAX_DRAIN_SECONDS = 3;
    static final int ROUND_COUNT = 100;
    static final int WRITER_WEIGHT = 1 << 20;
    static final long RARE_WRITER_DELAY_NANOS = 100_000_000;
    static final byte[] DATA = new byte[16];

    final String workload, variant, path, timedMode;
    final int tasks, readPercent, nodeCount;
    final long holdNanos, rampNanos, runNanos;
    final List<CuratorFramework> clients = new ArrayList<>();
    final List<InterProcessLock> heldLocks = new ArrayList<>();
    final List<DistributedQueue<byte[]>> queues = Collections.synchronizedList(new ArrayList<>());
    final List<Long> latencies = Collections.synchronizedList(new ArrayList<>());
    final AtomicLong cycles = new AtomicLong();
    final AtomicLong windowCycles = new AtomicLong();
    volatile long windowStart = Long.MAX_VALUE;
    volatile long windowEnd = Long.MAX_VALUE;

    CuratorBench(String[] job) throws Exception {
        workload = job[1];
        variant = job[2];
        path = job[3];
        tasks = Integer.parseInt(job[5]);
        readPercent = Integer.parseInt(job[6]);
        holdNanos = Long.parseLong(job[7]) * 1000;
        timedMode = job[8];
        nodeCount = Integer.parseInt(job[9]);
        rampNanos = Long.parseLong(job[10]) * 1_000_000;
        runNanos = Long.parseLong(job[11]) * 1_000_000;
        for (int i = 0; i < Integer.parseInt(job[4]); i++) {
            clients.add(CuratorFrameworkFactory.newClient(job[0], new RetryNTimes(10, 100)));
            clients.get(i).start();
        }
        for (CuratorFramework client : clients) {
            client.blockUntilConnected();
        }
    }

    public static void main(String[] args) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            System.exit(1);
        });
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            CuratorBench bench = new CuratorBench(line.split(" "));
            String result = bench.run();
            for (DistributedQueue<byte[]> queue : bench.queues) {
                queue.close();
            }
            bench.clients.parallelStream().forEach(CuratorFramework::close);
            System.out.println(result);
        }
        System.exit(0);
    }

    String run() throws Exception {
        CuratorFramework client = clients.get(0);
        CuratorFramework observer = clients.get(clients.size() - 1);
        Semaphore events = new Semaphore(0);
        switch (workload) {
            case "lock":
            case "queue":
            case "mutex":
            case "election":
            case "semaphore":
            case "rare-writer":
            case "random-modes":
                return runContended();
            case "new-keys":
            case "own-keys":
            case "random-keys":
                return runInThreads(task -> {
                    for (long number = 0, start; (start = System.nanoTime()) < windowEnd; number++) {
                        String key = switch (workload) {
                            case "own-keys" -> String.valueOf(task);
                            case "new-keys" -> task + "-" + number;
                            default -> String.valueOf(ThreadLocalRandom.current().nextInt(RANDOM_KEY_COUNT));
                        };
                        CuratorFramework taskClient = clients.get(task % clients.size());
                        InterProcessMutex mutex = new InterProcessMutex(taskClient, path + "/0/" + key);
                        mutex.acquire();
                        recordCycle(start, true);
                        mutex.release();
                    }
                });
            case "add":
            case "put":
            case "multi-lock":
            case "permits":
            case "barrier":
            case "revoke":
            case "discovery":
                return runInThreads(task -> {
                    Step step = createStep(clients.get(task % clients.size()), path + "/inner");
                    for (long start; (start = System.nanoTime()) < windowEnd; recordCycle(start, true)) {
                        step.run();
                    }
                });
            case "drain":
                return drainQueue(events);
            case "meet":
                long startNanos = System.nanoTime();
                runInThreads(task -> {
                    for (int round = 0; round < ROUND_COUNT; round++) {
                        DistributedDoubleBarrier barrier =
                                new DistributedDoubleBarrier(clients.get(task), path + "/" + round, clients.size());
                        barrier.enter();
                        barrier.leave();
                    }
                });
                return formatRate(ROUND_COUNT, startNanos);
            case "notify":
                startNodeCache(observer, path, events);
                events.acquire();
                return repeatCycle(() -> {
                    client.setData().forPath(path, DATA);
                    events.acquire();
                    return null;
                });
            case "register":
                return repeatCycle(() -> {
                    registerNode(client).close();
                    return null;
                });
            case "group":
                CuratorCache members = CuratorCache.build(observer, path);
                members.listenable().addListener((type, before, after) -> events.release());
                members.start();
                events.acquire();
                return repeatCycle(() -> {
                    PersistentNode member = registerNode(client);
                    events.acquire();
                    member.close();
                    events.acquire();
                    return null;
                });
            case "watch-stats":
            case "watch-filtered":
                return repeatStep(nodeCount, () -> loadSelectedTree(observer));
            case "watch-events":
                return receiveEvents(client, observer, events);
            case "watch-discover":
                return followInstances(client, observer, events);
            case "watch-gzip":
                byte[] numbers = IntStream.range(0, nodeCount).mapToObj(number -> number + " ")
                        .collect(Collectors.joining()).getBytes(UTF_8);
                return repeatStep(1, () -> {
                    client.setData().compressed().forPath(path, numbers);
                    client.getData().decompressed().forPath(path);
                });
            default:
                return runOnce(client, events);
        }
    }

    void loadSelectedTree(CuratorFramework client) throws Exception {
        TreeCache.Builder builder = TreeCache.newBuilder(client, path);
        if (workload.equals("watch-stats")) {
            builder.setCacheData(false);
        } else {
            builder.setSelector(new DefaultTreeCacheSelector() {
                public boolean acceptChild(String child) {
                    return child.split("/").length <= 3 || child.endsWith("0");
                }
            });
        }
        Semaphore loaded = new Semaphore(0);
        try (TreeCache tree = builder.build()) {
            tree.getListenable().addListener((source, event) -> {
                if (event.getType() == TreeCacheEvent.Type.INITIALIZED) {
                    loaded.release();
                }
            });
            tree.start();
            loaded.acquire();
        }
    }

    String receiveEvents(CuratorFramework client, CuratorFramework observer, Semaphore events) throws Exception {
        PersistentWatcher watcher = new PersistentWatcher(observer, path, true);
        watcher.getResetListenable().addListener(events::release);
        watcher.getListenable().addListener(event -> events.release());
        watcher.start();
        events.acquire();
        return repeatStep(nodeCount, () -> {
            for (int first = 0; first < nodeCount; first += 1000) {
                List<CuratorOp> writes = new ArrayList<>();
                for (int i = first; i < Math.min(nodeCount, first + 1000); i++) {
                    writes.add(client.transactionOp().setData().forPath(path + "/" + i / 1000 + "/" + i % 1000, DATA));
                }
                client.transaction().forOperations(writes);
            }
            events.acquire(nodeCount);
        });
    }

    String followInstances(CuratorFramework client, CuratorFramework observer, Semaphore events) throws Exception {
        JsonInstanceSerializer<Void> serializer = new JsonInstanceSerializer<>(Void.class);
        for (int id = 0; id < nodeCount; id++) {
            byte[] data = serializer.serialize(createInstance(String.valueOf(id), 0));
            client.create().creatingParentsIfNeeded().forPath(path + "/web/" + id, data);
        }
        ServiceCache<Void> cache = ServiceDiscoveryBuilder.builder(Void.class).client(observer).basePath(path).build()
                .serviceCacheBuilder().name("web").build();
        cache.start();
        cache.addListener(new ServiceCacheListener() {
            public void cacheChanged() {
                // The listener is not told what has changed.
                cache.getInstances();
                events.release();
            }

            public void stateChanged(CuratorFramework source, ConnectionState state) {}
        });
        AtomicInteger port = new AtomicInteger();
        return repeatStep(1, () -> {
            client.setData().forPath(path + "/web/0", serializer.serialize(createInstance("0", port.incrementAndGet())));
            events.acquire();
        });
    }

    static ServiceInstance<Void> createInstance(String id, int port) {
        return new ServiceInstance<>("web", id, "host", port, null, null, 0, ServiceType.DYNAMIC, null);
    }

    /** Runs `step`, which handles `itemCount` items, for at least the job's duration. */
    String repeatStep(int itemCount, Step step) throws Exception {
        long start = System.nanoTime();
        int stepCount = 0;
        for (; System.nanoTime() - start < runNanos; stepCount++) {
            step.run();
        }
        return formatRate(stepCount * itemCount, start);
    }

    String runOnce(CuratorFramework client, Semaphore events) throws Exception {
        long start = System.nanoTime();
        if (workload.equals("caches")) {
            for (int i = 0; i < nodeCount; i++) {
                startNodeCache(client, path + "/" + i / 1000 + "/" + i % 1000, events);
            }
            events.acquire(nodeCount);
        } else if (variant.equals("TreeCache")) {
            TreeCache tree = new TreeCache(client, path);
            tree.getListenable().addListener((source, event) -> events.release());
            tree.start();
            events.acquire(nodeCount + nodeCount / 1000 + 1);
        } else if (workload.equals("tree") || workload.equals("mixed-tree")) {
            CuratorCache tree = CuratorCache.build(client, path);
            tree.listenable().addListener(CuratorCacheListener.builder().forInitialized(events::release).build());
            tree.start();
            events.acquire();
            if (tree.size() < nodeCount) {
                throw new IllegalStateException("loaded " + tree.size() + " nodes, expected " + nodeCount);
            }
        } else if (workload.equals("hold")) {
            for (int i = 0; i < nodeCount; i++) {
                heldLocks.add(new InterProcessMutex(client, path + "/" + i / 1000 + "/" + i % 1000));
                heldLocks.get(i).acquire();
            }
        } else if (workload.equals("delete-tree")) {
            client.delete().deletingChildrenIfNeeded().forPath(path);
        } else {
            throw new IllegalArgumentException(workload);
        }
        return formatRate(nodeCount, start);
    }

    static String formatRate(int count, long start) {
        return count * 1e9 / (System.nanoTime() - start) + " 0 0 " + count;
    }

    interface Step {
        void run() throws Exception;
    }

    Step createStep(CuratorFramework client, String inner) throws Exception {
        switch (workload) {
            case "add":
                // No delay between retries, which is the fastest.
                DistributedAtomicLong counter = new DistributedAtomicLong(client, inner, new RetryNTimes(0, 0));
                return () -> {
                    while (!counter.increment().succeeded()) {}
                };
            case "put":
                DistributedQueue<byte[]> queue = startQueue(client, null, inner);
                return () -> queue.put(DATA);
            case "multi-lock":
                InterProcessLock multiLock =
                        new InterProcessMultiLock(client, List.of(path + "/a", path + "/b", path + "/c"));
                return () -> acquireLock(client, multiLock).close();
            case "permits":
                InterProcessSemaphoreV2 semaphore = new InterProcessSemaphoreV2(client, path, PERMITS);
                return () -> semaphore.returnAll(semaphore.acquire(PERMITS));
            case "barrier":
                DistributedBarrier barrier = new DistributedBarrier(client, inner);
                return () -> {
                    barrier.setBarrier();
                    barrier.removeBarrier();
                    barrier.waitOnBarrier();
                };
            case "revoke":
                InterProcessMutex mutex = new InterProcessMutex(client, inner);
                return () -> {
                    Semaphore revoked = new Semaphore(0);
                    mutex.makeRevocable(lock -> revoked.release());
                    mutex.acquire();
                    Revoker.attemptRevoke(client, mutex.getParticipantNodes().iterator().next());
                    revoked.acquire();
                    mutex.release();
                };
            default:
                ServiceDiscovery<Void> discovery =
                        ServiceDiscoveryBuilder.builder(Void.class).client(client).basePath(path).build();
                discovery.start();
                return () -> {
                    ServiceInstance<Void> instance = createInstance(UUID.randomUUID().toString(), 1);
                    discovery.registerService(instance);
                    discovery.queryForInstances("web").iterator().next();
                    discovery.unregisterService(instance);
                };
        }
    }

    /** Uses a lock path, for at-least-once delivery as in zk-recipes. */
    DistributedQueue<byte[]> startQueue(CuratorFramework client, Semaphore consumed, String items) throws Exception {
        QueueConsumer<byte[]> consumer = consumed == null ? null : new QueueConsumer<>() {
            public void consumeMessage(byte[] message) {
                consumed.release();
            }

            public void stateChanged(CuratorFramework source, ConnectionState state) {}
        };
        QueueSerializer<byte[]> bytes = new QueueSerializer<>() {
            public byte[] serialize(byte[] message) {
                return message;
            }

            public byte[] deserialize(byte[] message) {
                return message;
            }
        };
        DistributedQueue<byte[]> queue = QueueBuilder.builder(client, consumer, bytes, items)
                .lockPath(items + "-locks")
                .putInBackground(workload.equals("drain"))
                .buildQueue();
        queue.start();
        queues.add(queue);
        return queue;
    }

    String drainQueue(Semaphore consumed) throws Exception {
        DistributedQueue<byte[]> producer = startQueue(clients.get(0), null, path + "/items");
        for (int i = 0; i < tasks; i++) {
            producer.put(DATA);
        }
        producer.flushPuts(1, TimeUnit.MINUTES);
        long start = System.nanoTime();
        for (CuratorFramework client : clients) {
            startQueue(client, consumed, path + "/items");
        }
        boolean isDrained = consumed.tryAcquire(tasks, MAX_DRAIN_SECONDS, TimeUnit.SECONDS);
        return formatRate(isDrained ? tasks : consumed.availablePermits(), start);
    }

    void startNodeCache(CuratorFramework client, String node, Semaphore events) throws Exception {
        if (variant.equals("NodeCache")) {
            NodeCache cache = new NodeCache(client, node);
            cache.getListenable().addListener(events::release);
            cache.start();
        } else {
            CuratorCache cache = CuratorCache.build(client, node, CuratorCache.Options.SINGLE_NODE_CACHE);
            cache.listenable().addListener((type, before, after) -> events.release());
            cache.start();
        }
    }

    PersistentNode registerNode(CuratorFramework client) throws Exception {
        PersistentNode node = new PersistentNode(client, CreateMode.EPHEMERAL, false, path + "/" + cycles, DATA);
        node.start();
        node.waitForInitialCreate(30, TimeUnit.SECONDS);
        return node;
    }

    String repeatCycle(Callable<Void> action) throws Exception {
        startMeasurement();
        for (long start; (start = System.nanoTime()) < windowEnd; ) {
            action.call();
            recordCycle(start, true);
        }
        return formatResult();
    }

    interface Task {
        void run(int number) throws Exception;
    }

    String runInThreads(Task task) throws Exception {
        List<Thread> threads = new ArrayList<>();
        for (int i = 0; i < tasks * clients.size(); i++) {
            int number = i;
            threads.add(new Thread(() -> {
                try {
                    task.run(number);
                } catch (Exception error) {
                    throw new IllegalStateException(error);
                }
            }));
            threads.get(i).start();
        }
        startMeasurement();
        for (Thread thread : threads) {
            thread.join();
        }
        return formatResult();
    }

    String runContended() throws Exception {
        AtomicInteger holderWeight = new AtomicInteger();
        List<Thread> threads = new ArrayList<>();
        InterProcessLock blockingLock = new InterProcessReadWriteLock(clients.get(0), path).writeLock();
        if (workload.equals("queue")) {
            blockingLock.acquire();
        }
        int sessions = clients.size() - (workload.equals("rare-writer") ? 1 : 0);
        for (int i = 0; i < tasks * sessions; i++) {
            CuratorFramework client = clients.get(i % sessions);
            boolean isReader = 100 * i >= (100 - readPercent) * tasks * sessions;
            threads.add(new Thread(() -> runLockCycles(client, isReader, 0, holderWeight)));
        }
        if (sessions < clients.size()) {
            CuratorFramework writerClient = clients.get(sessions);
            threads.add(new Thread(() -> runLockCycles(writerClient, false, RARE_WRITER_DELAY_NANOS, holderWeight)));
        }
        threads.forEach(Thread::start);
        if (workload.equals("queue")) {
            while (clients.get(0).checkExists().forPath(path).getNumChildren() <= threads.size()) {
                Thread.sleep(10);
            }
            blockingLock.release();
        }
        startMeasurement();
        for (Thread thread : threads) {
            thread.join();
        }
        return formatResult();
    }

    void runLockCycles(CuratorFramework client, boolean isReader, long delayNanos, AtomicInteger holderWeight) {
        InterProcessReadWriteLock rw = new InterProcessReadWriteLock(client, path);
        InterProcessLock writeLock =
                workload.equals("mutex") ? new InterProcessMutex(client, path) : rw.writeLock();
        InterProcessSemaphoreV2 semaphore = new InterProcessSemaphoreV2(client, path, PERMITS);
        boolean isSemaphore = workload.equals("semaphore");
        for (long start; (start = System.nanoTime()) < windowEnd; ) {
            if (workload.equals("random-modes")) {
                isReader = ThreadLocalRandom.current().nextInt(100) < readPercent;
            }
            InterProcessLock lock = isReader ? rw.readLock() : writeLock;
            try (AutoCloseable guard = isSemaphore ? semaphore.acquire() : acquireLock(client, lock)) {
                int weight = isReader || isSemaphore ? 1 : WRITER_WEIGHT;
                int otherWeight = holderWeight.getAndAdd(weight);
                if (otherWeight >= (isSemaphore ? PERMITS : isReader ? WRITER_WEIGHT : 1)) {
                    throw new IllegalStateException("mutual exclusion violated: holder weight " + otherWeight);
                }
                recordCycle(start, !timedMode.equals(isReader ? "write" : "read"));
                holdLock();
                holderWeight.addAndGet(-weight);
            } catch (Exception error) {
                throw new IllegalStateException(error);
            }
            if (delayNanos > 0) {
                sleep(delayNanos);
            }
        }
    }

    static void sleep(long nanos) {
        for (long end = System.nanoTime() + nanos; System.nanoTime() < end; ) {
            LockSupport.parkNanos(end - System.nanoTime());
        }
    }

    /** Spins below a millisecond, where no timer is precise enough. */
    void holdLock() {
        long end = System.nanoTime() + holdNanos;
        sleep(holdNanos >= 1_000_000 ? holdNanos : 0);
        while (System.nanoTime() < end) {}
    }

    AutoCloseable acquireLock(CuratorFramework client, InterProcessLock lock) throws Exception {
        if (workload.equals("election")) {
            LeaderLatch latch = new LeaderLatch(client, path);
            latch.start();
            latch.await();
            return latch;
        }
        lock.acquire();
        return lock::release;
    }

    void startMeasurement() {
        windowStart = System.nanoTime() + rampNanos;
        windowEnd = windowStart + runNanos;
    }

    void recordCycle(long start, boolean isTimed) {
        long now = System.nanoTime();
        cycles.incrementAndGet();
        if (now >= windowStart && now < windowEnd) {
            windowCycles.incrementAndGet();
        }
        if (now >= windowStart && isTimed) {
            latencies.add((now - start) / 1000);
        }
    }

    String formatResult() {
        Collections.sort(latencies);
        String percentiles = latencies.isEmpty()
                ? "0 0"
                : latencies.get(latencies.size() / 2) + " " + latencies.get(latencies.size() * 99 / 100);
        return windowCycles.get() * 1e9 / runNanos + " " + percentiles + " " + cycles;
    }
}
