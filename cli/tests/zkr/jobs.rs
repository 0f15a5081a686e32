//! `zkr jobs`.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn jobs_puts_lists_unlocks_requeues_and_removes_messages() {
    let context = TestContext::new().await;
    assert_fails(&mut context.build_command(&["jobs", "stats", "/jobs"]), 1, "no node at /jobs").await;
    context.run_ok(&["jobs", "put", "/jobs", "routine\x1b[31m"]).await;
    context.run_ok(&["jobs", "put", "--priority", "-1", "/jobs/", "urgent"]).await;
    context.run_ok(&["jobs", "put", "--delay", "1h", "/jobs", "later"]).await;
    let queue = context.zk.work_queue("/jobs").unwrap().with_dead_letter_queue("/dead", 2).unwrap();
    let task = soon(queue.take()).await.unwrap();

    let table = context.run_ok(&["jobs", "list", "/jobs"]).await;
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    let states_and_messages: Vec<_> = rows.iter().map(|row| (row[1], *row.last().unwrap())).collect();
    assert_eq!(states_and_messages, [("ready", r"routine\u{1b}[31m"), ("delayed", "later"), ("taken", "urgent")]);
    let stats = context.run_json(&["jobs", "stats", "/jobs"]).await;
    assert_eq!([&stats["ready"], &stats["delayed"], &stats["taken"]], [1, 1, 1]);
    assert_fails(&mut context.build_command(&["queue", "/jobs-locks"]), 1, "item lock of a work queue").await;

    context.run_ok(&["jobs", "remove", "--yes", "/jobs", rows[0][0]]).await;
    let item = task.path().to_string();
    assert_fails(&mut context.build_command(&["jobs", "unlock", "/jobs", &item]), 1, "--yes").await;
    assert_fails(&mut context.build_command(&["jobs", "remove", "-y", "/jobs", "/dead"]), 1, "not the path").await;
    context.run_ok(&["jobs", "unlock", "--yes", "/jobs", &item]).await;
    soon(task.lost()).await;
    soon(queue.take()).await.unwrap().retry_after(Duration::ZERO).await.unwrap();
    assert_eq!(context.run_json(&["jobs", "list", "/dead"]).await["data"], "urgent");

    assert_eq!(context.run_ok(&["jobs", "requeue", "/dead", "/jobs"]).await.trim(), "moved 1 messages to /jobs");
    let task = soon(queue.take()).await.unwrap();
    assert_eq!((task.data(), task.priority(), task.attempt_count()), (&b"urgent"[..], Some(-1), 1));
}
