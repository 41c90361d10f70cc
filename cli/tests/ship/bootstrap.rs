//! `render envoy`, in real Envoy.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::credentials::{forged, jwt_authn, signed};
use crate::harness::{Rendered, hourly, hourly_in_redis, refusal, render, statuses, try_render};
use crate::support::{
    Backend, Config, Connection, PATIENCE, Redis, Request, module, tidegate, wait_for, wait_until,
};

fn forwarded(envoy: &Rendered, chains: &[&str]) -> Vec<u16> {
    let send = |chain| statuses(envoy.port, &Request::get("/").header("x-forwarded-for", chain), 1);
    chains.iter().flat_map(send).collect()
}

#[test]
fn it_limits_a_named_upstream_and_reports_in_the_log_and_the_metrics() {
    let backend = Backend::start();
    let envoy =
        Rendered::start(&hourly(2), &["--upstream", &format!("localhost:{}", backend.port)]);
    assert_eq!(statuses(envoy.port, &Request::get("/"), 3), [200, 200, 429]);
    assert_eq!(backend.received().len(), 2);

    let line: Value = wait_for("the rejection's log line", || {
        serde_json::from_str(
            envoy.process.log().lines().find(|line| line.contains("\"status\":429"))?,
        )
        .ok()
    });
    assert_eq!(
        (&line["details"], &line["ip"]),
        (&json!("tidegate_rate_limited[all]"), &json!("127.0.0.1"))
    );
    wait_until("the labelled metric", || {
        let metrics = Connection::open(envoy.admin_port).send(&Request::get("/stats/prometheus"));
        metrics.text().contains(r#"tidegate_rejected{policy="shop",rule="all"} 1"#)
    });
}

/// A rendered Envoy in front of an upstream that reads one request's head and then runs `serve`.
fn in_front_of(serve: fn(TcpStream)) -> Rendered {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let upstream = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        read_head(&stream);
        serve(stream);
    });
    Rendered::start(&hourly(1), &["--upstream", &upstream])
}

fn read_head(stream: &TcpStream) -> Vec<String> {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.take_while(|line| !line.is_empty()).collect()
}

#[test]
fn an_event_stream_outlasts_envoys_default_timeout() {
    let envoy = in_front_of(|mut stream| {
        write!(
            stream,
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
        )
        .unwrap();
        for _ in 0..18 {
            write!(stream, "data: tick\n\n").unwrap();
            thread::sleep(Duration::from_secs(1));
        }
    });
    let response = Connection::open(envoy.port).send(&Request::get("/"));
    assert_eq!(response.text().matches("tick").count(), 18);
}

#[test]
fn a_websocket_works_and_its_handshake_is_limited() {
    let envoy = in_front_of(|mut stream| {
        write!(
            stream,
            "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
        )
        .unwrap();
        std::io::copy(&mut &stream, &mut &stream).ok();
    });
    let upgrade = Request::get("/").header("connection", "upgrade").header("upgrade", "websocket");
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, envoy.port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(&upgrade.to_bytes()).unwrap();
    assert_eq!(read_head(&socket)[0], "HTTP/1.1 101 Switching Protocols");
    let mut echo = [0; 4];
    socket.write_all(b"ping").and_then(|()| socket.read_exact(&mut echo)).unwrap();
    assert_eq!(&echo, b"ping");
    assert_eq!(statuses(envoy.port, &upgrade, 1), [429]);
}

#[test]
fn more_streams_can_be_open_than_envoys_default_allows() {
    const STREAMS: usize = 1_100;
    let backend = Backend::start();
    let upstream = format!("127.0.0.1:{}", backend.port);
    let envoy = Rendered::start(&hourly(STREAMS as u64), &["--upstream", &upstream]);
    let mut connections = Vec::new();
    for open in 1..=STREAMS {
        let mut connection = Connection::open(envoy.port);
        connection.write(&Request::get("/").header("x-hold", "1").to_bytes()).unwrap();
        connections.push(connection);
        // In steps, so that the backend's queue of new connections does not overflow.
        if open % 50 == 0 {
            backend.wait_for(open);
        }
    }
    backend.release();
    assert!(connections.iter_mut().all(|connection| connection.read().unwrap().status == 200));
}

/// Before 1.39, Envoy gives all the filters of a VM the environment of the first.
#[test]
fn a_filter_gets_its_password_behind_one_that_has_none() {
    const FILTERS: &str =
        "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config/http_filters";
    let redis = Redis::start_with(&["--requirepass", "sesame"]);
    let (module, address) = (module(), format!("127.0.0.1:{}", redis.port));
    let envoy = Rendered::start_with(|ports| {
        let bootstrap = |policy: &Value, flags: &[&str]| -> Value {
            let flags = [ports, &["--module", module.to_str().unwrap()], flags].concat();
            serde_saphyr::from_str(&render("envoy", policy, &flags)).unwrap()
        };
        let first = bootstrap(&json!({"name": "first", "rules": []}), &[]);
        let mut both = bootstrap(&hourly_in_redis(1), &["--redis", &address]);
        let filters = both.pointer_mut(FILTERS).unwrap().as_array_mut().unwrap();
        filters.insert(0, first.pointer(FILTERS).unwrap()[0].clone());
        both.to_string()
    });
    assert_eq!(statuses(envoy.port, &Request::get("/"), 2), [200, 429]);
}

#[test]
fn counters_end_with_the_last_filter_of_their_vm_id() {
    let in_vm = |vm_id: &str| {
        let mut filter = tidegate("tidegate", hourly(1));
        filter["typed_config"]["config"]["vm_config"]["vm_id"] = vm_id.into();
        filter
    };
    let envoy = Config::default().pushable_filter(in_vm("first")).start();
    assert_eq!(statuses(envoy.port, &Request::get("/"), 2), [200, 429]);
    let virtual_machines = || envoy.stat("wasm.envoy.wasm.runtime.v8.active");
    let of_one_filter = virtual_machines();
    assert!(envoy.push(&in_vm("second")));
    wait_until("the first filter's VMs to end", || virtual_machines() <= of_one_filter);
    assert!(envoy.push(&in_vm("first")));
    assert_eq!(statuses(envoy.port, &Request::get("/"), 2), [200, 429]);
}

#[test]
fn a_caller_cannot_choose_its_address() {
    for flags in [&[][..], &["--trusted-cidr", "198.51.100.0/24"]] {
        let envoy = Rendered::start(&hourly(1), flags);
        assert_eq!(forwarded(&envoy, &["192.0.2.1", "192.0.2.2"]), [200, 429], "{flags:?}");
    }
}

#[test]
fn a_trusted_balancer_can_name_the_client_and_no_more() {
    for flags in [["--trusted-hops", "1"], ["--trusted-cidr", "127.0.0.0/8"]] {
        let envoy = Rendered::start(&hourly(1), &flags);
        let chains = ["192.0.2.1", "192.0.2.2", "203.0.113.9, 192.0.2.1"];
        assert_eq!(forwarded(&envoy, &chains), [200, 200, 429], "{flags:?}");
    }
}

#[test]
fn text_in_the_policy_reaches_the_filter_unchanged() {
    let body = "a: b\n---\n# $ \"'\\ %REQ(x)% é\u{85}\u{2028}\u{7f}\u{feff}😀";
    let mut policy = hourly(0);
    policy["response"] = json!({"body": body, "content_type": "text/plain"});
    let envoy = Rendered::start(&policy, &[]);
    assert_eq!(Connection::open(envoy.port).send(&Request::get("/")).text(), body);
}

#[test]
fn verified_claims_reach_the_policy_under_its_own_key() {
    let provider = &jwt_authn("unused")["typed_config"]["providers"]["test"];
    let jwks = tempfile::NamedTempFile::new().unwrap();
    fs::write(&jwks, provider["local_jwks"]["inline_string"].as_str().unwrap()).unwrap();
    let mut policy = hourly(1);
    policy["jwt_payload"] = "claims".into();
    policy["rules"][0]["key"] = "jwt:sub".into();
    let flags = [
        "--jwks",
        jwks.path().to_str().unwrap(),
        "--jwt-issuer",
        provider["issuer"].as_str().unwrap(),
    ];
    let envoy = Rendered::start(&policy, &flags);
    for user in ["a", "b"] {
        assert_eq!(statuses(envoy.port, &signed("/", json!({"sub": user})), 2), [200, 429]);
    }
    assert_eq!(statuses(envoy.port, &forged("/", json!({"sub": "c"})), 1), [401]);
    assert_eq!(statuses(envoy.port, &Request::get("/"), 2), [200, 429]);
}

#[test]
fn proxies_share_a_limit_over_tls_and_refuse_a_certificate_for_another_name() {
    let folder = tempfile::tempdir().unwrap();
    let [certificate, key] =
        ["certificate", "key"].map(|name| folder.path().join(name).display().to_string());
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    fs::write(&certificate, identity.cert.pem()).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let settings: Vec<_> =
        "--port 0 --tls-port PORT --tls-auth-clients no --requirepass sesame".split(' ').collect();
    let redis = Redis::start_with(
        &[&settings[..], &["--tls-cert-file", &certificate, "--tls-key-file", &key]].concat(),
    );

    let proxies = ["127.0.0.1", "localhost", "localhost"].map(|host| {
        let address = format!("{host}:{}", redis.port);
        Rendered::start(&hourly_in_redis(3), &["--redis", &address, "--redis-ca", &certificate])
    });
    let answers = proxies.each_ref().map(|envoy| statuses(envoy.port, &Request::get("/"), 2));
    assert_eq!(answers, [[503, 503], [200, 200], [200, 429]]);
}

#[test]
fn flags_that_would_do_nothing_or_cannot_be_read_are_refused() {
    for (flags, cause) in [
        (&["--redis", "cache:6379"][..], "the policy would not use it"),
        (&["--jwks", "keys.json", "--jwt-issuer", "me"], "no jwt: source"),
        (&["--upstream", "http://api:80"], "HOST:PORT with no scheme"),
        (&["--trusted-hops", "1", "--trusted-cidr", "10.0.0.0/8"], "cannot be used with"),
    ] {
        let message = refusal(try_render("envoy", &hourly(1), flags));
        assert!(message.contains(cause), "{message}");
    }
}
