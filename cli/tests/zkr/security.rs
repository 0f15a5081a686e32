//! TLS and SASL.

use std::fs;

use crate::support::*;

#[tokio::test]
async fn zkr_connects_with_tls_client_certificate_and_sasl() {
    let directory = tempfile::tempdir().unwrap();
    let write_file = |name: &str, text: String| {
        fs::write(directory.path().join(name), text).unwrap();
        directory.path().join(name).display().to_string()
    };
    let [server, client] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let ca = write_file("ca.pem", format!("\u{feff}{}", server.cert.pem().replace('\n', "\r\n")));
    let certificate = write_file("client.pem", client.cert.pem());
    let key = write_file("client.key", client.signing_key.serialize_pem());
    let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
    let jaas = write_file("jaas", format!("Server {{ {module} required user_app=\"secret\"; }};"));
    let builder = Cluster::builder()
        .tls(write_file("server.pem", server.signing_key.serialize_pem() + &server.cert.pem()), &certificate)
        .setting("authProvider.sasl", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
        .jvm_option("-Dzookeeper.fips-mode=false")
        .jvm_option(format!("-Djava.security.auth.login.config={jaas}"));
    let cluster = builder.start().await.unwrap();
    let connect_string = &cluster.secure_connect_string();

    let build_authenticated_command = |arguments: &[&str]| {
        let mut command = build_command(connect_string, &[&["--tls-ca", &ca], arguments].concat());
        command.envs([("ZKR_TLS_CERT", &*certificate), ("ZKR_TLS_KEY", &key), ("ZKR_SASL", "app:secret")]);
        command
    };
    for (arguments, expected) in [
        (&["create", "/private"][..], "/private"),
        (&["getacl", "/private"], "sasl:app:cdrwa"),
        (&["status"], "standalone"),
    ] {
        let output = soon(build_authenticated_command(arguments).output()).await.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }
    let mut without_tls = build_command(connect_string, &["ls"]);
    let mut without_certificate = build_command(connect_string, &["ls", "--tls-ca", &ca]);
    tokio::join!(
        assert_fails(&mut without_tls, 1, "it expects TLS"),
        assert_fails(&mut without_certificate, 1, "the client certificate"),
    );
    assert_fails(build_authenticated_command(&["ls"]).env("ZKR_SASL", "app:wrong"), 1, "rejected the credentials")
        .await;
    assert_fails(&mut build_command(connect_string, &["ls", "--tls-ca", &key]), 1, "contains no certificate").await;
    assert_fails(
        &mut build_command(connect_string, &["ls", "--tls-ca", &ca, "--tls-cert", &certificate]),
        1,
        "contains no private key",
    )
    .await;
    assert_fails(&mut build_command(connect_string, &["ls", "--tls-cert", &certificate]), 1, "--tls-ca").await;
}
