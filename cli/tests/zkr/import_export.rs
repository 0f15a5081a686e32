//! ACLs, export and import.

use std::assert_matches;

use serde_json::json;
use zk_recipes::{Acl, AuthId, Error, Framework, Permission};
use zk_recipes_testkit::{Fault, Op};

use crate::support::*;

/// Creates `/mine` as `app:secret` and returns its ACL entry, which contains the hash that the server computed.
async fn create_private_node(context: &TestContext) -> String {
    soon(context.build_command(&["create", "/mine"]).env("ZKR_AUTH", "app:secret").output()).await.unwrap();
    let output =
        soon(context.build_command(&["getacl", "/mine"]).env("ZKR_AUTH", "app:secret").output()).await.unwrap();
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[tokio::test]
async fn getacl_and_setacl_use_zkcli_notation() {
    let context = TestContext::new().await;
    context.run_ok(&["create", "-p", "/app/a/b"]).await;
    let acl = format!("world:anyone:r,{},ip:192.0.2.0/24:cd", create_private_node(&context).await);
    for (invalid_acl, expected_message) in [
        ("world:anyone", "scheme:id"),
        ("world:anyone:rx", "invalid permission"),
        ("digest:app:0123456789abcdef0123456789abcdef:r", "not a password"),
        ("sasl:bob,world:anyone:r", "scheme:id"),
    ] {
        assert_fails(&mut context.build_command(&["setacl", "/app", invalid_acl]), 1, expected_message).await;
    }
    assert_fails(&mut context.build_command(&["setacl", "-v", "7", "/app", &acl]), 1, "version").await;
    context.run_ok(&["setacl", "-R", "/app", &acl.replace(":r,", ":R, ")]).await;
    let output =
        soon(context.build_command(&["getacl", "-R", "/app"]).env("ZKR_AUTH", "app:secret").output()).await.unwrap();
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        ["/app", "/app/a", "/app/a/b"].map(|path| format!("{path} {acl}\n")).concat()
    );
    assert_fails(&mut context.build_command(&["setacl", "-R", "/app", "world:anyone:r"]), 1, "permission denied").await;
}

#[tokio::test]
async fn export_and_import_preserve_data_and_acls_despite_bom_crlf_and_line_order() {
    let source = TestContext::new().await;
    let target = TestContext::new().await;
    let binary: Vec<u8> = (0..=255).cycle().take(1_000_000).collect();
    source.zk.create("/app/closed/binary").data(&binary).with_parents().await.unwrap();
    source.zk.create("/app/é x").data("two\r\nlines \u{2028}").await.unwrap();
    source.zk.create("/app/session").ephemeral().await.unwrap();
    let mut transaction = source.zk.transaction();
    for index in 0..3_000 {
        transaction = transaction.create(format!("/app/{index}"), [7; 100]);
    }
    transaction.await.unwrap();
    source.run_ok(&["setacl", "/app/closed", "world:anyone:r"]).await;
    let export = source.run_ok(&["export", "/app"]).await;
    assert_eq!(export.lines().count(), 3_004);

    let edited_export = format!("\u{feff}{}\r\n\r\n", export.lines().rev().collect::<Vec<_>>().join("\r\n"));
    let import = async |options: &[&str]| {
        let output = target.run_with_stdin(&[&["import", "-"], options].concat(), edited_export.as_bytes()).await;
        let combined_output = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let last_line =
            combined_output.lines().rfind(|line| !line.ends_with("so far") && !line.contains("no credentials"));
        (output.status.success(), last_line.unwrap().to_owned())
    };
    assert_eq!(import(&["--dry-run"]).await, (true, "3004 created, 0 replaced, 0 left alone (dry run)".into()));
    assert_eq!(target.run_ok(&["ls"]).await, "zookeeper\n");
    assert!(import(&[]).await.0);
    assert_eq!(target.run_ok(&["export", "/app"]).await, export);
    assert_eq!(import(&[]).await, (true, "0 created, 0 replaced, 3004 left alone".into()));

    target.zk.transaction().set("/app/1", "theirs", None).delete("/app/2", None).await.unwrap();
    let (is_success, message) = import(&[]).await;
    assert!(
        !is_success && message.contains("/app/1") && target.zk.exists("/app/2").await.unwrap().is_none(),
        "{message}"
    );
    assert_eq!(import(&["--skip-existing"]).await.1, "1 created, 0 replaced, 3003 left alone");
    assert_eq!(import(&["--overwrite"]).await.1, "0 created, 1 replaced, 3003 left alone");
    assert!(import(&["--namespace", "copy", "--to", "/"]).await.0 && import(&["--to", "/deep/er"]).await.0);
    for root in ["/copy", "/deep/er"] {
        assert_eq!(target.run_ok(&["export", root]).await, export.replace("\"/app", &format!("\"{root}")));
    }
}

#[tokio::test]
async fn invalid_import_writes_nothing_and_export_reports_unreadable_nodes() {
    let context = TestContext::new().await;
    context.run_ok(&["create", "/locked"]).await;
    context.run_ok(&["setacl", "/locked", "world:anyone:r"]).await;
    let too_large = format!(r#"{{"path": "/b", "data": "{}"}}"#, "x".repeat(1 << 20));
    for (line, expected_message) in [
        (&br#"{"path": "/b", "dta": "typo"}"#[..], "line 2: unknown field `dta`"),
        (br#"{"path": "/b", "data": "cut off"#, "line 2: EOF"),
        (br#"{"path": "b"}"#, "must start with"),
        (br#"{"path": "/a"}"#, "twice"),
        (br#"{"path": "/a/b/c"}"#, "not that child"),
        (br#"{"path": "/b", "acl": ["digest:app:x:r"]}"#, "masked by the server"),
        (br#"{"path": "/b", "acl": ["nonsense:x:r"]}"#, "ACL of /b"),
        (br#"{"path": "/locked/b"}"#, "cannot create nodes in /locked"),
        (br#"{"path": "/locked", "data": "new"}"#, "cannot write to /locked"),
        (br#"{"path": "/locked", "acl": ["world:anyone:rw"]}"#, "cannot set the ACL of /locked"),
        (too_large.as_bytes(), "too large"),
        (b"\xff\xfe{\0", "UTF-8"),
    ] {
        let output =
            context.run_with_stdin(&["import", "--overwrite", "-"], &[b"{\"path\": \"/a\"}\n", line].concat()).await;
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(expected_message), "{message}");
        assert_eq!(context.run_ok(&["ls"]).await, "locked\nzookeeper\n");
    }
    create_private_node(&context).await;
    assert_fails(&mut context.build_command(&["export", "/"]), 1, "lacks 1 nodes").await;
}

#[tokio::test]
async fn import_completes_interrupted_import_and_continues_sequence_numbers() {
    let context = TestContext::new().await;
    let file = r#"{"path": "/log", "acl": ["world:anyone:cr"]}
        {"path": "/log/entry-0000000003"}
        {"path": "/log/entry-0000001200"}"#;
    // The state after the first batch of an interrupted import.
    let unfinished = r#"{"path": "/log", "acl": ["world:anyone:cr", "world:anyone:cdra"]}"#;
    for text in [unfinished, file] {
        assert!(context.run_with_stdin(&["import", "-"], text.as_bytes()).await.status.success());
    }
    assert_eq!(context.run_ok(&["getacl", "/log"]).await, "world:anyone:cr\n");
    assert_eq!(context.run_ok(&["create", "-s", "/log/entry-"]).await, "/log/entry-0000001201\n");
}

#[tokio::test]
async fn import_continues_the_sequence_of_an_empty_parent_and_rejects_one_past_the_limit() {
    let context = TestContext::new().await;
    context.zk.create("/source").await.unwrap();
    for _ in 0..40 {
        let created = context.zk.create("/source/item-").sequential().await.unwrap();
        context.zk.delete(created.path).await.unwrap();
    }
    let import = async |target: &str| {
        let export = context.run_ok(&["export", "/source"]).await;
        context.run_with_stdin(&["import", "--to", target, "-"], export.as_bytes()).await
    };
    assert!(import("/empty").await.status.success());
    assert_eq!(context.run_ok(&["create", "-s", "/empty/item-"]).await, "/empty/item-0000000040\n");

    context.zk.create("/source/backup-20250101120000").await.unwrap();
    assert!(import("/timestamp").await.status.success());

    context.zk.create("/source/queue-1500000000").await.unwrap();
    let output = import("/queue").await;
    assert!(String::from_utf8(output.stderr).unwrap().contains("--no-sequences"));
    assert_eq!((output.status.code(), context.zk.exists("/queue").await.unwrap()), (Some(1), None));
}

#[tokio::test]
async fn import_fills_a_read_only_parent_with_a_long_path_and_a_gap_in_its_sequence() {
    let context = TestContext::new().await;
    let parent = format!("/{}", "x".repeat(1_100));
    let lines = [json!({"path": parent, "acl": ["world:anyone:r"]}), json!({"path": format!("{parent}/n-0000002000")})];
    let output =
        context.run_with_stdin(&["import", "-"], lines.map(|line| line.to_string()).join("\n").as_bytes()).await;
    assert!(output.status.success(), "{output:?}");
    assert_eq!(context.run_ok(&["getacl", &parent]).await, "world:anyone:r\n");
    assert_eq!(zk_recipes::next_sequence_number(&context.zk.exists(&parent).await.unwrap().unwrap()), 2_001);
}

#[tokio::test]
async fn failed_import_exposes_no_data_and_can_be_retried() {
    let context = TestContext::new().await;
    let owner =
        Framework::builder(context.cluster.connect_string()).digest_auth("app", "secret").connect().await.unwrap();
    let private_acl = create_private_node(&context).await;
    context.zk.create("/a-password").data("old").await.unwrap();
    let lines = [
        json!({"path": "/a-password", "data": "new", "acl": [private_acl]}),
        json!({"path": "/append-only", "acl": ["world:anyone:cr"]}),
        json!({"path": "/append-only/child"}),
        json!({"path": "/read-only", "acl": ["world:anyone:r"]}),
        json!({"path": "/read-only/first"}),
        json!({"path": "/read-only/second-batch", "data": "x".repeat(300_000)}),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, lines.map(|line| line.to_string()).join("\n")).unwrap();
    let file = file.path().to_str().unwrap();

    let proxy = context.cluster.proxy().unwrap();
    let is_second_batch =
        |request: &zk_recipes_testkit::Request| request.op == Op::Multi && request.path.ends_with("batch");
    let trap = proxy.trap(Fault::StallReply, is_second_batch);
    let import = ZkrProcess::spawn(&mut build_command(&proxy.connect_string(), &["import", "--overwrite", file]));
    soon(trap.sprung()).await;
    assert_matches!(context.zk.get("/a-password").await, Err(Error::NoAuth { .. }));
    assert_matches!(context.zk.create("/read-only/other").await, Err(Error::NoAuth { .. }));
    proxy.cut();
    proxy.heal();
    assert_eq!(import.wait_for_exit().await, Some(1));

    let append_only = Acl::new(Permission::CREATE | Permission::READ, AuthId::anyone());
    assert_eq!(context.zk.get_acl("/append-only").await.unwrap().0, [append_only]);
    assert_eq!(owner.get_acl("/a-password").await.unwrap().0.len(), 1);
    assert_eq!(context.zk.exists("/read-only").await.unwrap(), None);
    context.run_ok(&["import", "--skip-existing", file]).await;
    assert_eq!(context.zk.children("/read-only").await.unwrap(), ["first", "second-batch"]);
}

#[tokio::test]
async fn import_and_setacl_accept_acls_that_zkcli_accepts() {
    let context = TestContext::new().await;
    let acl =
        [Acl::new(Permission::ALL, AuthId::new("digest", "app:secret")), Acl::new(Permission::ALL, AuthId::anyone())];
    context.zk.create("/source").acl(acl.clone()).await.unwrap();
    let export = context.run_ok(&["export", "/source"]).await;
    assert!(context.run_with_stdin(&["import", "--to", "/copy", "-"], export.as_bytes()).await.status.success());
    assert_eq!(context.zk.get_acl("/copy").await.unwrap().0, acl);
    context.run_ok(&["setacl", "/copy", "world:anyone:r,"]).await;
    assert_eq!(context.run_ok(&["getacl", "/copy"]).await, "world:anyone:r\n");
}
