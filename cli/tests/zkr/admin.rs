//! `locks`, `revoke`, `break`, `counter`, `services` and `status`.

use serde_json::{Value, json};
use zk_recipes::{Fairness, Framework, LossCause, ServiceInstance};

use crate::support::*;

#[tokio::test]
async fn stuck_lock_is_listed_revoked_and_broken() {
    let context = TestContext::new().await;
    let lock = context.zk.rw_lock("/app/locks/report", Fairness::default()).unwrap().with_holder_data("web-1\x1b[2J");
    let mut holder = lock.write().await.unwrap();
    holder.downgrade().await.unwrap();
    let _permits = context.zk.semaphore("/app/uploads", 2).unwrap().acquire_many(2).await.unwrap();
    context.zk.create("/app/block-0000000001").await.unwrap();
    let mut waiter = context.spawn_zkr(&["lock", "/app/locks/report", "--", "echo", "granted"]);
    let _permit_waiter = context.spawn_zkr(&["lock", "--permits", "2", "/app/uploads", "--", "true"]);
    context.wait_for_queue_length("/app/locks/report", 2).await;
    context.wait_for_queue_length("/app/uploads/leases", 3).await;

    let session = format!("{:#x}", context.zk.session_id().unwrap());
    let node = holder.node();
    let table = context.run_ok(&["locks"]).await;
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
    let summary: Vec<_> = rows.iter().map(|row| [row[0], row[3], row[4]]).collect();
    assert_eq!(summary, [["/app/locks/report", "1", &session], ["/app/uploads", "1", &session]], "{table}");
    assert!(!table.contains('\x1b') && context.run_ok(&["queue", "/app/locks/report"]).await.contains(node.name()));
    let permits = context.run_json(&["queue", "/app/uploads"]).await;
    assert_eq!(
        Vec::from_iter(permits.as_array().unwrap().iter().map(|contender| &contender["state"])),
        ["holds", "holds", "waits"]
    );

    context.run_ok(&["revoke", "/app/locks/report"]).await;
    soon(holder.revoked()).await;
    assert_fails(&mut context.build_command(&["break", "/app/locks/report"]), 1, "--yes").await;
    assert_fails(&mut context.build_command(&["break", "-y", "/app/locks/report", "other"]), 1, "no contender other")
        .await;
    assert_fails(&mut context.build_command(&["break", "-y", "/app/locks"]), 1, "has no holder").await;
    assert_fails(&mut context.build_command(&["break", "-y", "/app"]), 1, "has no holder").await;
    assert_fails(&mut context.build_command(&["revoke", "/app", "block-0000000001"]), 1, "persistent").await;
    assert_eq!(holder.loss(), None);
    context.run_ok(&["break", "--yes", "/app/locks/report", node.as_str()]).await;
    assert_eq!(waiter.read_line().await, "granted");
    soon(holder.lost()).await;
    assert_eq!(holder.loss(), Some(LossCause::NodeDeleted));
}

#[tokio::test]
async fn locks_are_sorted_and_filtered_and_show_their_keys() {
    let context = TestContext::new().await;
    let locks = context.zk.keyed_rw_lock("/keys", Fairness::default()).unwrap();
    let mut guards = Vec::new();
    for key in ["old", "a/\x1b", "busy"] {
        guards.push(locks.write(key).await.unwrap());
        let ctime = context.zk.exists(guards.last().unwrap().node()).await.unwrap().unwrap().ctime;
        eventually(async || context.zk.set("/keys", "").await.unwrap().mtime > ctime).await;
    }
    let _waiter = context.spawn_zkr(&["lock", "/keys/busy", "--", "true"]);
    context.wait_for_queue_length("/keys/busy", 2).await;
    for (arguments, expected_keys) in [
        (&["--sort", "path"][..], &["a/\x1b", "busy", "old"][..]),
        (&["--sort", "waiters"], &["busy", "a/\x1b", "old"]),
        (&["--sort", "age"], &["old", "a/\x1b", "busy"]),
        (&["--contended"], &["busy"]),
    ] {
        let output = context.run_ok(&[&["locks", "--json"], arguments].concat()).await;
        let keys: Vec<_> =
            output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["key"].clone()).collect();
        assert_eq!(keys, expected_keys, "{arguments:?}");
    }
    let table = context.run_ok(&["locks"]).await;
    assert!(table.contains("/keys/a%2F%1B (key \"a/") && !table.contains('\x1b'), "{table}");
}

#[tokio::test]
async fn revoke_sends_sigterm_to_revocable_command() {
    let context = TestContext::new().await;
    let mut holder =
        context.spawn_zkr(&["lock", "--revocable", "/lock", "--", "sh", "-c", "echo holding; exec sleep 600"]);
    holder.read_line().await;
    context.run_ok(&["revoke", "/lock"]).await;
    assert_eq!(holder.wait_for_exit().await, Some(128 + 15));
}

#[tokio::test]
async fn counter_and_services_work_without_java() {
    let context = TestContext::new().await;
    let output = soon(
        context.build_command(&["counter", "--add", "-5", "/ids"]).env("PATH", "").env("JAVA_HOME", "/none").output(),
    );
    assert_eq!(output.await.unwrap().stdout, b"-5\n");
    assert_eq!(context.run_ok(&["counter", "--i32", "--set", "7", "/short"]).await, "7\n");
    assert_eq!(context.run_json(&["counter", "/short", "--add", "1"]).await["value"], 8);
    assert_eq!(context.zk.atomic_i32("/short").unwrap().get().await.unwrap(), 8);
    assert_fails(&mut context.build_command(&["counter", "/short", "--add", "5000000000"]), 1, "does not fit").await;
    context.run_ok(&["create", "/text", "twelve"]).await;
    assert_fails(&mut context.build_command(&["counter", "/text", "--set", "1"]), 1, "6 bytes").await;

    let instance = ServiceInstance::new("billing", "192.0.2.7\x1b[2J", 8080).with_id("b-1");
    let _registered = context.zk.discovery("/services").unwrap().register(instance).await.unwrap();
    let table = context.run_ok(&["services"]).await;
    assert!(["billing", "8080", "b-1"].iter().all(|word| table.contains(word)) && !table.contains('\x1b'), "{table}");
    assert_eq!(context.run_json(&["services", "/services", "billing"]).await["port"], 8080);
}

#[tokio::test]
async fn status_reports_roles_lag_and_quorum_loss() {
    let mut cluster = Cluster::ensemble().await.unwrap();
    let connect_string = cluster.connect_string() + "/chroot";
    let get_status = async || {
        let output = soon(build_command(&connect_string, &["--json", "status"]).output()).await.unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        let rows: Vec<Value> = stdout.lines().map(|row| row.parse().unwrap()).collect();
        (output.status.success(), rows)
    };
    let (is_healthy, rows) = get_status().await;
    let leader = cluster.leader().await.unwrap();
    assert!(is_healthy && rows.iter().all(|row| row["lag"] == 0 && row["latency_ms"].is_string()), "{rows:?}");
    assert_eq!((&rows[leader]["role"], &rows[(leader + 1) % 3]["role"]), (&json!("leader"), &json!("follower")));

    cluster.kill(0);
    cluster.kill(1);
    eventually(async || get_status().await.1[2]["problem"] == "it has no quorum").await;
    assert_fails(&mut build_command(&connect_string, &["status"]), 1, "3 of 3 servers").await;
}

#[tokio::test]
async fn counter_requires_format_for_data_that_could_be_text() {
    let context = TestContext::new().await;
    for (text, expected_message) in
        [("1009", "text \"1009\" and as the i32 825241657"), ("12345678", "i64"), ("42", "--format text")]
    {
        context.zk.create("/counter").data(text).or_set().await.unwrap();
        assert_fails(&mut context.build_command(&["counter", "--add", "1", "/counter"]), 1, expected_message).await;
        assert_eq!(context.zk.get("/counter").await.unwrap().data, text.as_bytes());
    }
    assert_eq!(context.run_ok(&["counter", "--format", "text", "--add", "1", "/counter"]).await, "43\n");
    assert_eq!(context.zk.get("/counter").await.unwrap().data, b"43");
}

#[tokio::test]
async fn services_lists_what_curator_accepts_and_reports_other_nodes() {
    let context = TestContext::new().await;
    let instance = r#"{"name":"broker","id":"a","address":"host","port":8082,"sslPort":-1}"#;
    context.zk.create("/services/broker/a").data(instance).with_parents().await.unwrap();
    assert_eq!(context.run_json(&["services"]).await["port"], 8082);
    context.zk.create("/services/broker/invalid").data("{").await.unwrap();
    let output = soon(context.build_command(&["services"]).output()).await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stdout).unwrap().contains("8082"));
    assert!(String::from_utf8(output.stderr).unwrap().contains("/services/broker/invalid"));
}

#[tokio::test]
async fn break_removes_only_the_permits_that_are_held() {
    let context = TestContext::new().await;
    let holders = context.zk.semaphore("/permits", 5).unwrap().acquire_many(5).await.unwrap();
    let other_client = Framework::builder(context.cluster.connect_string()).connect().await.unwrap();
    let successor = tokio::spawn(async move { other_client.semaphore("/permits", 5)?.acquire_many(5).await });
    context.wait_for_queue_length("/permits/leases", 10).await;
    assert_eq!(context.run_ok(&["--json", "break", "--yes", "/permits"]).await.lines().count(), 5);
    for permit in &holders {
        soon(permit.lost()).await;
    }
    let permits = soon(successor).await.unwrap().unwrap();
    assert!(permits.iter().all(|permit| permit.loss().is_none()));
}
