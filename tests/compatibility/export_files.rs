//! Files that an earlier `zkr export` wrote.

use std::process::Command;

use zk_recipes::{Acl, AuthId, Permission};

use crate::support::*;
use crate::{RECIPES_RELEASE, build_released_command};

#[tokio::test]
async fn export_from_earlier_release_is_imported_completely() {
    let source = TestContext::new().await;
    let binary: Vec<u8> = (0..=255).collect();
    source.zk.create("/app/closed/binary").data(&binary).with_parents().await.unwrap();
    source.zk.create("/app/é x").data("two\r\nlines").await.unwrap();
    source.zk.create("/app/backup-20250101120000").await.unwrap();
    source.zk.set_acl("/app/closed", [Acl::new(Permission::READ, AuthId::anyone())]).await.unwrap();
    let queue = source.zk.work_queue("/app/jobs").unwrap();
    for message in ["consumed", "first"] {
        queue.put(message).await.unwrap();
    }
    queue.try_take().await.unwrap().unwrap().ack().await.unwrap();
    source.zk.delete("/app/jobs-locks").with_children().await.unwrap();
    let export = |context| {
        let output = build_released_command(RECIPES_RELEASE, "zkr", context).args(["export", "/app"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, export(&source)).unwrap();

    let target = TestContext::new().await;
    let mut import = Command::new(std::env::var("ZKR").expect("`make compatibility` sets ZKR to this build's binary"));
    import.arg("import").arg(file.path());
    let output = import.env("ZKR_CONNECT", target.cluster.connect_string()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(export(&target), export(&source));
    let queue = target.zk.work_queue("/app/jobs").unwrap();
    queue.put("second").await.unwrap();
    assert_eq!(soon(queue.take()).await.unwrap().data(), b"first");
}
