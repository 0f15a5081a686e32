//! Credentials, default ACLs, TLS and SASL.

use zk_recipes::{Acl, AuthId, Error, Fairness, Mode, Permission};

use crate::support::*;

#[tokio::test]
async fn credentials_make_nodes_private_and_contenders_readable() {
    let context = TestContext::new().await;
    let connect_as_owner = || context.builder().digest_auth("app", "secret").namespace("app").connect();
    let zk = connect_as_owner().await.unwrap();
    let same_user = connect_as_owner().await.unwrap();
    zk.create("/a/b").data("private").with_parents().await.unwrap();
    assert_eq!(same_user.get("/a/b").await.unwrap().data, b"private");
    for path in ["/app", "/app/a", "/app/a/b"] {
        assert_matches!(context.zk.get(path).await, Err(Error::NoAuth { .. }));
    }

    let guard = zk.mutex("/lock").unwrap().lock().await.unwrap();
    let node = format!("/app/lock/{}", zk.children("/lock").await.unwrap()[0]);
    context.zk.get(&node).await.unwrap();
    assert_matches!(context.zk.set(&node, "").await, Err(Error::NoAuth { .. }));
    assert_matches!(soon(context.zk.mutex("/app/lock").unwrap().lock()).await, Err(Error::NoAuth { .. }));
    drop(guard);
    drop(soon(same_user.mutex("/lock").unwrap().lock()).await.unwrap());
}

#[tokio::test]
async fn default_acl_shares_lock_across_identities() {
    let context = TestContext::new().await;
    let open_acl = || [Acl::new(Permission::ALL, AuthId::anyone())];
    let connect = |user| context.builder().digest_auth(user, "secret").default_acl(open_acl()).connect();
    let lock = async |user| connect(user).await.unwrap().rw_lock("/lock", Fairness::PhaseFair).unwrap();
    let guard = lock("ann").await.write().await.unwrap();
    let waiter = context.enqueue("/lock", &lock("bob").await, Mode::Write).await;
    drop(guard);
    drop(waiter.wait_for_grant().await);
}

#[tokio::test]
async fn denied_delete_is_reported_and_retried_until_it_succeeds() {
    let context = TestContext::new().await;
    let allow_anyone = |permission| [Acl::new(permission, AuthId::anyone())];
    context
        .zk
        .create("/lock")
        .acl(allow_anyone(Permission::READ | Permission::CREATE | Permission::ADMIN))
        .await
        .unwrap();
    let guard = context.zk.mutex("/lock").unwrap().lock().await.unwrap();
    assert_matches!(guard.release().await, Err(Error::NoAuth { .. }));
    // When the last handle is dropped, the session closes and the server deletes its node.
    context.zk.create("/kept").acl(allow_anyone(Permission::READ | Permission::CREATE)).await.unwrap();
    drop(context.connect().await.mutex("/kept").unwrap().lock().await.unwrap());
    context.wait_for_child_count("/kept", 0).await;

    context.zk.set_acl("/lock", allow_anyone(Permission::ALL)).await.unwrap();
    context.wait_for_child_count("/lock", 0).await;

    context.zk.set_acl("/lock", allow_anyone(Permission::CREATE | Permission::DELETE)).await.unwrap();
    assert_matches!(soon(context.zk.mutex("/lock").unwrap().lock()).await, Err(Error::NoAuth { .. }));
    eventually(async || context.cluster.ephemeral_count().await.unwrap() == 0).await;
}

#[tokio::test]
async fn unreadable_root_does_not_prevent_lease_renewal() {
    let context = TestContext::new().await;
    context.zk.create("/open").await.unwrap();
    context.zk.set_acl("/", [Acl::new(Permission::ADMIN, AuthId::anyone())]).await.unwrap();
    let (zk, proxy) = context.connect_with_short_session().await;
    let guard = zk.mutex("/open/lock").unwrap().lock().await.unwrap();
    // Each transaction that names `/` would fail, and be recorded in the server's audit log.
    let mut requests = Vec::new();
    eventually(async || {
        requests.extend(proxy.take_requests());
        requests.iter().filter(|request| is_heartbeat(request)).count() >= 10
    })
    .await;
    assert!(requests.iter().all(|request| request.path != "/"), "{requests:?}");
    guard.release().await.unwrap();
}

#[cfg(feature = "sasl-digest-md5")]
#[tokio::test]
async fn sasl_authenticates_each_connection() {
    use zk_recipes::client::SaslOptions;

    let jaas = tempfile::NamedTempFile::new().unwrap();
    let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
    std::fs::write(&jaas, format!("Server {{ {module} required user_app=\"secret\"; }};")).unwrap();
    let cluster = Cluster::builder()
        .setting("authProvider.sasl", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
        .jvm_option("-Dzookeeper.fips-mode=false")
        .jvm_option(format!("-Djava.security.auth.login.config={}", jaas.path().display()));
    let context = TestContext::with_cluster(cluster.start().await.unwrap()).await;
    let (zk, proxy) =
        context.connect_via_proxy_with(|builder| builder.sasl(SaslOptions::digest_md5("app", "secret"))).await;
    zk.create("/private").await.unwrap();
    assert_matches!(context.zk.get("/private").await, Err(Error::NoAuth { .. }));
    proxy.expire_sessions().await.unwrap();
    assert_eq!(zk.get_acl("/private").await.unwrap().0, [Acl::new(Permission::ALL, AuthId::new("sasl", "app"))]);

    let wrong = context.builder().sasl(SaslOptions::digest_md5("app", "hunter2"));
    assert!(!format!("{wrong:?}").contains("hunter2"));
    let error = soon(wrong.connect()).await.unwrap_err();
    assert!(error.to_string().contains("zookeeper.fips-mode"), "{error}");
    assert_matches!(error, Error::AuthFailed);
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn tls_connects_only_to_trusted_server() {
    use zk_recipes::Framework;
    use zk_recipes::client::TlsOptions;

    let generate_certificate = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let server = generate_certificate();
    let untrusted = generate_certificate();
    let key_store = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key_store, server.signing_key.serialize_pem() + &server.cert.pem()).unwrap();
    let cluster = Cluster::builder().tls(key_store.path(), key_store.path()).setting("ssl.clientAuth", "none");
    let cluster = cluster.start().await.unwrap();
    let build_tls_options = |pem: String| TlsOptions::new().with_pem_ca(&pem).unwrap();
    let builder = || Framework::builder(cluster.secure_connect_string());
    // These tests are built with both of rustls's providers, and install none.
    let zk = builder().tls(build_tls_options(server.cert.pem())).connect().await.unwrap();
    zk.mutex("/lock").unwrap().lock().await.unwrap().release().await.unwrap();
    zk.close().await.unwrap();

    for (misconfigured, cause) in [
        (builder().tls(build_tls_options(untrusted.cert.pem())), "the TLS handshake failed"),
        (builder(), "it expects TLS"),
        (
            Framework::builder(cluster.connect_string()).tls(build_tls_options(server.cert.pem())),
            "it does not speak TLS",
        ),
    ] {
        let causes = get_connect_failure(misconfigured).await;
        assert!(causes.contains(cause), "{causes}");
    }
    let without_roots = soon(builder().tls(TlsOptions::new()).connect()).await.unwrap_err();
    assert!(without_roots.to_string().contains("TLS needs a CA certificate"), "{without_roots}");
}

#[tokio::test]
async fn acl_provider_applies_to_nodes_parents_and_recipes() {
    let context = TestContext::new().await;
    let marker_acl = vec![Acl::new(Permission::ALL, AuthId::new("ip", "127.0.0.1"))];
    let provided_acl = marker_acl.clone();
    let provider = move |path: &zk_recipes::ZkPath| {
        assert_ne!(path.name(), "panic");
        path.as_str().starts_with("/app/chosen").then(|| provided_acl.clone())
    };
    let zk = context.builder().namespace("app").acl_provider(provider).connect().await.unwrap();
    zk.create("/chosen/parent/node").with_parents().await.unwrap();
    zk.transaction().create("/chosen/step", "").create("/other", "").await.unwrap();
    let _node = zk.persistent_node("/chosen/member", "").await.unwrap();
    let guard = zk.mutex("/chosen/lock").unwrap().lock().await.unwrap();
    let contender_path = guard.node().to_string();
    let get_acl = async |path: &str| zk.get_acl(path).await.unwrap().0;
    for name in ["", "/parent", "/parent/node", "/step", "/member", "/lock"] {
        assert_eq!(get_acl(&format!("/chosen{name}")).await, marker_acl, "{name}");
    }
    assert_eq!(get_acl(&contender_path).await, marker_acl);
    for path in ["/", "/other"] {
        assert_eq!(get_acl(path).await, [Acl::new(Permission::ALL, AuthId::anyone())], "{path}");
    }

    assert_matches!(zk.create("/panic").await, Err(Error::InvalidArgument(_)));
    assert_matches!(soon(zk.mutex("/panic/lock").unwrap().lock()).await, Err(Error::Refused { .. }));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn custom_scheme_authenticates_each_session_and_makes_nodes_private() {
    let provider = "-Dzookeeper.authProvider.1=org.apache.zookeeper.server.auth.KeyAuthenticationProvider";
    let context = TestContext::with_cluster(Cluster::builder().jvm_option(provider).start().await.unwrap()).await;
    context.zk.create("/key").data("7").await.unwrap();
    let (zk, proxy) = context.connect_via_proxy_with(|builder| builder.auth("key", "7")).await;
    proxy.expire_sessions().await.unwrap();
    zk.create("/private").if_absent().await.unwrap();
    assert_eq!(zk.get_acl("/private").await.unwrap().0, [Acl::new(Permission::ALL, AuthId::new("key", ""))]);
    assert_matches!(soon(context.builder().auth("key", "8").connect()).await, Err(Error::AuthFailed));

    let anonymous = context.builder().auth("ip", "127.0.0.1").connect().await.unwrap();
    anonymous.create("/open").await.unwrap();
    assert_matches!(soon(context.builder().auth("unknown", "x").connect()).await, Err(Error::AuthFailed));
    assert_matches!(context.builder().auth("", "x").connect().await, Err(Error::InvalidArgument(_)));
}
