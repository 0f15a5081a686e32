//! Compressed data, shared with Curator.

use zk_recipes::{Error, NewNode, gzip};

use crate::peers::Peer;
use crate::support::*;

#[tokio::test]
async fn curator_and_builders_and_watches_read_each_others_compressed_data() {
    let context = TestContext::new().await;
    let zk = &context.zk;
    let mut curator = Peer::java("tests/peers/CuratorPeer.java", &[], &[&context.cluster.connect_string()]);
    zk.create("/create").compressed().data("rust").await.unwrap();
    zk.transaction().create_node(NewNode::new("/step").data("rust").compressed()).create("/set", "").await.unwrap();
    zk.set("/set", "rust").compressed().await.unwrap();
    for path in ["/create", "/step", "/set"] {
        assert_eq!(soon(curator.run_command(&format!("swap-compressed {path} java"))).await, "rust");
        assert_eq!(zk.get(path).decompressed().await.unwrap().data, b"java");
    }

    let text = zk.node_cache("/set").await.unwrap().decompressed().decode(|data| String::from_utf8(data.to_vec()));
    assert_eq!(text.get(), Ok(Some("java".into())));
    let layers = zk.multi_node_cache(["/set", "/absent"]).await.unwrap().decompressed();
    assert_eq!(layers.get()[0].data(), Some(&b"java"[..]));
    zk.set("/set", "this is plain text").await.unwrap();
    text.sync().await.unwrap();
    assert!(text.get().unwrap_err().to_string().contains("/set: expected gzip data"));
    assert_matches!(zk.get("/set").decompressed().await, Err(Error::Malformed { .. }));
}

#[test]
fn decompress_rejects_truncated_and_excessive_data() {
    let compressed = gzip::compress(vec![0; 1 << 20]);
    assert!(gzip::decompress(&compressed[..compressed.len() - 1]).is_err());
    let message = gzip::decompress(&compressed.repeat(65)).unwrap_err().to_string();
    assert!(message.contains("more than 67108864 bytes"), "{message}");
    assert_eq!(gzip::decompress(&gzip::compress("")).unwrap(), b"");
}
