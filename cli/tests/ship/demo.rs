//! `make envoy-up`, `make fleet-up` and their `-down` targets.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use crate::harness::{Demo, hourly, hourly_in_redis, listens, refusal, run, statuses, stdout};
use crate::support::{Connection, Process, Request, tool, wait_until};

#[test]
fn every_printed_burst_reaches_a_429_and_down_frees_the_ports() {
    for (name, rules) in [("envoy", 5), ("fleet", 1)] {
        let demo = Demo::new(name);
        let printed = stdout(demo.make("up"));
        let bursts: Vec<_> =
            printed.lines().filter_map(|line| line.strip_prefix("  curl -s")).collect();
        assert_eq!(bursts.len(), rules, "{printed}");
        for burst in bursts {
            let counts = run(Command::new("sh")
                .args(["-c", &format!("\"$0\" -s{burst}")])
                .arg(tool("get-curl")));
            assert!(counts.contains(" 200\n") && counts.contains(" 429\n"), "{burst}: {counts}");
        }
        assert!(stdout(demo.make("down")).contains("Stopped"));
        assert!(!demo.ports.into_iter().chain([demo.redis_port]).any(listens));
        assert!(stdout(demo.make("down")).contains("not running"));
    }
}

#[test]
fn an_edit_keeps_the_counters_and_a_bad_one_keeps_the_policy() {
    let demo = Demo::new("envoy");
    let (port, request) = (demo.ports[0], Request::get("/"));
    let limit = || Connection::open(port).send(&request).number("x-ratelimit-limit");
    demo.save_policy(hourly(2));
    stdout(demo.make("up"));
    assert_eq!(statuses(port, &request, 3), [200, 200, 429]);

    let yaml = "\u{feff}name: shop\r\nrules:\r\n- name: all\r\n  limits: {limit: 4, window: 1h, algorithm: sliding_log}\r\n";
    demo.save_policy(yaml.replace("window", "windwo"));
    wait_until("the reason", || {
        fs::read_to_string(demo.file("policy.log")).unwrap().contains("windwo")
    });
    assert_eq!(limit(), 2);
    assert!(refusal(demo.make("up")).contains("windwo"));

    demo.save_policy(yaml);
    wait_until("every worker to have the edit", || {
        let stats = Connection::open(demo.admin_ports[0])
            .send(&Request::get("/stats?filter=config_reload"));
        stats.text().contains("tidegate.config_reload: 2")
    });
    assert_eq!(statuses(port, &request, 3), [200, 200, 429]);
}

#[test]
fn a_fleet_shares_one_limit_under_a_policy_with_a_password() {
    let demo = Demo::new("fleet");
    let mut policy = hourly_in_redis(3);
    policy["redis"]["username"] = "limiter".into();
    demo.save_policy(policy);
    stdout(demo.make("up"));
    assert_eq!(
        demo.ports.map(|port| statuses(port, &Request::get("/"), 2)),
        [[200, 200], [200, 429]]
    );
}

#[test]
fn a_taken_port_is_named_and_nothing_is_left_running() {
    let demo = Demo::new("fleet");
    let _other = TcpListener::bind(("127.0.0.1", demo.ports[1])).unwrap();
    assert!(refusal(demo.make("up")).contains(&format!("port {} is taken", demo.ports[1])));
    assert!(!listens(demo.ports[0]) && !listens(demo.redis_port));
}

#[test]
fn down_leaves_alone_a_process_that_has_inherited_an_id() {
    use std::os::unix::process::CommandExt;

    let demo = Demo::new("envoy");
    fs::create_dir_all(demo.file("")).unwrap();
    let mut bystander =
        Process::spawn(Command::new("sleep").arg("600").process_group(0), demo.file("sleep.log"));
    fs::write(demo.file("envoy.pid"), bystander.pid().to_string()).unwrap();
    assert!(stdout(demo.make("down")).contains("not running"));
    assert!(!bystander.has_exited());
}
