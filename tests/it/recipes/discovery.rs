//! Service discovery.

use std::time::Duration;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use zk_recipes::{ConnectionState, Error, Payload, ServiceInstance, SpringPayload};

use crate::interop::locks::start_curator;
use crate::support::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Details {
    zone: String,
}

impl Payload for Details {
    const CLASS: Option<&str> = Some("CuratorPeer$Details");
}

#[tokio::test]
async fn instances_and_typed_payloads_interoperate_with_curator() {
    let context = TestContext::new().await;
    let mut peer = start_curator(&context);
    let discovery = context.zk.discovery("/services").unwrap();
    let instance = ServiceInstance::new("billing", "192.0.2.7", 8080).with_id("rust");
    let mut registration =
        discovery.register(instance.with_payload(&Details { zone: "a".into() }).unwrap()).await.unwrap();
    assert_eq!(soon(peer.run_command("announce /services billing")).await, "granted");
    assert_eq!(soon(peer.run_command("instances /services billing")).await, "java:9090:true:b rust:8080:true:a");
    registration.set_enabled(false).await.unwrap();
    assert_eq!(soon(peer.run_command("instances /services billing")).await, "java:9090:true:b rust:8080:false:a");

    let billing = discovery.service("billing").await.unwrap();
    let [curator_instance] = &billing.all()[..] else { panic!("{billing:?}") };
    assert_eq!(
        (curator_instance.id.as_str(), curator_instance.payload()),
        ("java", Some(Details { zone: "b".into() }))
    );
    assert_eq!(curator_instance.payload::<SpringPayload>(), None);
    assert_eq!(discovery.instances("billing").await.unwrap().len(), 2);
    assert_eq!(discovery.services().await.unwrap(), ["billing"]);
    soon(peer.run_command("release")).await;
    soon(billing.watch().wait_for(|all| all.is_empty())).await.unwrap();
}

#[tokio::test]
async fn selection_skips_unavailable_instances_and_registration_survives_expiry() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let discovery = zk.discovery("/s").unwrap();
    let build_instance = |id| ServiceInstance::new("web", "host", 1).with_id(id);
    let mut a = discovery.register(build_instance("a")).await.unwrap();
    let _b = discovery.register(build_instance("b").for_spring([])).await.unwrap();
    let out_of_service = build_instance("c").for_spring([("instance_status".into(), "OUT_OF_SERVICE".into())]);
    let _c = discovery.register(out_of_service).await.unwrap();
    context.zk.create("/s/web/junk").data("{").await.unwrap();
    let web = context.zk.discovery("/s").unwrap().service("web").await.unwrap();
    let select_ids = || {
        std::collections::BTreeSet::from_iter(
            (0..4).flat_map(|_| web.round_robin()).map(|selected| selected.id.clone()),
        )
    };
    assert_eq!(
        (Vec::from_iter(select_ids()), web.get_malformed_nodes()),
        (vec!["a".into(), "b".into()], vec!["junk".into()])
    );
    assert_eq!(web.all()[1].payload::<SpringPayload>().unwrap().metadata["instance_status"], "UP");

    web.mark_down(&web.all()[0], Duration::MAX);
    assert_eq!((select_ids().len(), web.random().unwrap().id.as_str()), (1, "b"));
    web.mark_down(&web.all()[1], Duration::MAX);
    assert_eq!(select_ids().len(), 2);
    web.mark_down(&web.all()[1], Duration::ZERO);
    assert_eq!(select_ids().len(), 1);
    web.mark_down(&web.all()[0], millis(10));
    eventually(async || select_ids().len() == 2).await;

    assert_matches!(a.update(build_instance("other")).await, Err(Error::InvalidArgument(_)));
    assert_matches!(discovery.service("a/b").await, Err(Error::InvalidArgument(_)));
    proxy.expire_sessions().await.unwrap();
    a.update(ServiceInstance::new("web", "host", 2).with_id("a")).await.unwrap();
    soon(web.watch().wait_for(|all| all.iter().map(|selected| selected.port).eq([Some(2), Some(1)]))).await.unwrap();
}

#[tokio::test]
async fn query_accepts_what_curator_accepts_and_reports_other_nodes() {
    let context = TestContext::new().await;
    let variants = [
        (r#""port":8080,"sslPort":-1"#, Some(8080), true),
        (r#""port":" 8080","enabled":"True","registrationTimeUTC":"17""#, Some(8080), true),
        (r#""port":8080.9,"enabled":0,"registrationTimeUTC":null"#, Some(8080), false),
        (r#""port":"","enabled":null,"address":17,"serviceType":1"#, None, false),
        (r#""port":1,"port":2,"name":null,"unknown":[]"#, Some(2), true),
    ];
    for (index, (fields, ..)) in variants.iter().enumerate() {
        let json = format!(r#"{{"id":{index},"payload":{{"@class":"CuratorPeer$Details","zone":"a"}},{fields}}} x"#);
        context.zk.create(format!("/s/web/{index}")).data(json).with_parents().await.unwrap();
    }
    let describe = |(index, (_, port, enabled)): (usize, &(_, Option<u16>, bool))| {
        format!("{index}:{}:{enabled}:a", port.map_or("null".into(), |port| port.to_string()))
    };
    let expected: Vec<_> = variants.iter().enumerate().map(describe).collect();
    assert_eq!(soon(start_curator(&context).run_command("instances /s web")).await, expected.join(" "));

    context.zk.create("/s/web/invalid").data(r#"{"port":"http"}"#).await.unwrap();
    let query = context.zk.discovery("/s").unwrap().query("web").await.unwrap();
    let found: Vec<_> = query.instances.iter().map(|instance| (instance.port, instance.enabled)).collect();
    assert_eq!(found, variants.map(|(_, port, enabled)| (port, enabled)));
    assert_matches!(&query.skipped[..], [Error::Malformed { path, .. }] if path.name() == "invalid");
}

async fn read_instance(context: &TestContext) -> Value {
    serde_json::from_slice(&context.zk.get("/s/web/a").await.unwrap().data).unwrap()
}

#[tokio::test]
async fn set_enabled_also_sets_the_spring_status() {
    let context = TestContext::new().await;
    let instance = ServiceInstance::new("web", "host", 1).with_id("a").for_spring([]);
    let mut registration = context.zk.discovery("/s").unwrap().register(instance).await.unwrap();
    for (enabled, status) in [(false, "OUT_OF_SERVICE"), (true, "UP")] {
        registration.set_enabled(enabled).await.unwrap();
        assert_eq!(read_instance(&context).await["payload"]["metadata"]["instance_status"], status);
    }
}

#[tokio::test]
async fn instance_disabled_by_operator_stays_disabled() {
    let context = TestContext::new().await;
    let (zk, proxy) = context.connect_via_proxy().await;
    let build_instance = |port| ServiceInstance::new("web", "host", port).with_id("a");
    let mut registration = zk.discovery("/s").unwrap().register(build_instance(1)).await.unwrap();
    let mut edited = read_instance(&context).await;
    edited["enabled"] = false.into();
    context.zk.set("/s/web/a", edited.to_string()).await.unwrap();

    for status in ["DOWN", "UP"] {
        registration.update(build_instance(2).for_spring([("instance_status".into(), status.into())])).await.unwrap();
    }
    assert_eq!(read_instance(&context).await["enabled"], false);
    proxy.expire_sessions().await.unwrap();
    registration.update(build_instance(3)).await.unwrap();
    let stored = read_instance(&context).await;
    assert_eq!((&stored["enabled"], &stored["port"]), (&false.into(), &3.into()));
    registration.set_enabled(true).await.unwrap();
    assert!(context.zk.discovery("/s").unwrap().instances("web").await.unwrap()[0].enabled);
}

#[tokio::test]
async fn consumers_never_miss_a_registration_that_moves_to_a_new_session() {
    let mut context = TestContext::new().await;
    let (provider, proxy) = context.connect_via_proxy_with(|builder| builder.session_timeout(millis(5_000))).await;
    let instance = ServiceInstance::new("web", "host", 1).with_id("a");
    let _registration = provider.discovery("/s").unwrap().register(instance).await.unwrap();
    let _member = provider.group("/group").unwrap().join("a", "").await.unwrap();
    let old_session_id = provider.session_id().unwrap();
    proxy.cut();
    context.cluster.stop(0).await.unwrap();
    wait_for_state(&provider, ConnectionState::Lost).await;

    // The restarted server gives the old session another timeout.
    context.cluster.restart(0).await.unwrap();
    let consumer = context.connect().await;
    let service = consumer.discovery("/s").unwrap().service("web").await.unwrap();
    let members = consumer.group("/group").unwrap().members().await.unwrap();
    let service_sizes = service.watch().stream().map(|all| all.len());
    let group_sizes = members.watch().stream().map(|all| all.len());
    let sizes = futures::stream::select(service_sizes, group_sizes);
    let checker = tokio::spawn(sizes.for_each(async |size| assert_eq!(size, 1)));
    proxy.heal();
    for path in ["/s/web/a", "/group/a"] {
        eventually(async || consumer.get(path).await.unwrap().stat.ephemeral_owner != old_session_id).await;
    }
    consumer.close().await.unwrap();
    soon(checker).await.unwrap();
}
