//! The accessors of `Error`, and the serde formats.

use crate::support::*;

#[tokio::test]
async fn errors_name_their_path_and_only_those_without_effect_are_retryable() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let missing = zk.transaction().create("/first", "").delete("/missing", None).await.unwrap_err();
    let _guard = context.zk.mutex("/lock").unwrap().lock().await.unwrap();
    let timeout = zk.mutex("/lock").unwrap().lock_timeout(millis(50)).await.unwrap_err();
    let _trap = proxy.trap(Fault::DropReply, |request| request.path == "/item-");
    let unknown = zk.create("/item-").sequential().await.unwrap_err();
    let invalid = zk.get("relative").await.unwrap_err();
    for (error, expected_path, expected_is_retryable) in [
        (missing, Some("/missing"), false),
        (timeout, Some("/lock"), true),
        (unknown, Some("/item-"), false),
        (invalid, None, false),
    ] {
        assert_eq!(error.path().map(|path| path.as_str()), expected_path, "{error}");
        assert_eq!(error.is_retryable(), expected_is_retryable, "{error}");
    }
}

#[cfg(feature = "serde")]
#[test]
fn paths_and_tokens_serialize_as_text_and_numbers() {
    use zk_recipes::{FencingToken, ZkPath};

    let value = (ZkPath::new("/a/b").unwrap(), FencingToken::from(7));
    let json = serde_json::to_string(&value).unwrap();
    assert_eq!(json, r#"["/a/b",7]"#);
    assert_eq!(serde_json::from_str::<(ZkPath, FencingToken)>(&json).unwrap(), value);
    assert!(serde_json::from_str::<ZkPath>(r#""a/b""#).unwrap_err().to_string().contains("a/b"));
}
