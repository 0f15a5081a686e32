import java.io.File;
import java.util.List;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.data.ACL;
import org.apache.zookeeper.data.Id;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.auth.DigestAuthenticationProvider;
import org.apache.zookeeper.server.persistence.FileSnap;

/**
 * Writes a snapshot whose nodes have the given sequence counter. Arguments: file, counter, paths. A path that starts
 * with "/digest" grants all but ADMIN to app:secret.
 */
public class SnapshotWriter {
    public static void main(String[] args) throws Exception {
        Id app = new Id("digest", DigestAuthenticationProvider.generateDigest("app:secret"));
        List<ACL> digestAcl = List.of(new ACL(ZooDefs.Perms.ALL & ~ZooDefs.Perms.ADMIN, app));
        DataTree tree = new DataTree();
        for (int i = 2; i < args.length; i++) {
            List<ACL> acl = args[i].startsWith("/digest") ? digestAcl : ZooDefs.Ids.OPEN_ACL_UNSAFE;
            tree.createNode(args[i], "kept".getBytes(), acl, 0, -1, 0, 0);
            tree.setCversionPzxid(args[i], Integer.parseInt(args[1]), 0);
        }
        File file = new File(args[0]);
        new FileSnap(file.getParentFile()).serialize(tree, new ConcurrentHashMap<>(), file, false);
        System.out.println("written");
        System.exit(0);
    }
}
