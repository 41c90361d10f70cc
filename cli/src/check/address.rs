//! Set-ups in which the filter does not get each client's address.

use serde_json::Value;
use tidegate::policy::Policy;

use super::plugin::Host;
use super::tree::{descendants, field, items, mentions};
use crate::policy_file::reads_address;

const UNTRUSTED: &str = "cannot be told from forged ones, so those clients share one counter";

pub fn warning(host: Host, policy: &Policy, everything: &[&Value]) -> Option<String> {
    if !reads_address(policy) {
        return None;
    }
    if let Some(header) = &policy.client_ip.header {
        let Host::Envoy(Some((manager, _))) = host else { return None };
        let reads_last_entry = header == "x-forwarded-for" && policy.client_ip.hops == 1;
        return (reads_last_entry && appends_peer(manager)).then(|| {
            "Envoy adds its own peer to X-Forwarded-For, so the last entry is your balancer, not the client; \
             set \"hops\": 2 in client_ip"
                .into()
        });
    }
    let of_kind = |kind: &'static str| everything.iter().filter(move |it| it["kind"] == kind);
    match host {
        Host::Envoy(chain) => of_manager(chain?.0),
        Host::Istio(_) => {
            of_kind("EnvoyFilter").flat_map(|it| descendants(it)).find_map(of_detectors)
        }
        Host::EnvoyGateway => of_kind("ClientTrafficPolicy")
            .find_map(|it| of_envoy_gateway(&it["spec"]["clientIPDetection"])),
    }
}

fn of_manager(manager: &Value) -> Option<String> {
    if !detectors(manager).is_empty() {
        return of_detectors(manager);
    }
    (field(manager, "use_remote_address") != true && !has_hops(manager)).then(|| {
        "Envoy takes addresses from the caller's own X-Forwarded-For, which cannot be trusted, so all who send it share \
         one counter; set `use_remote_address: true`, and `xff_num_trusted_hops` behind a balancer"
            .into()
    })
}

fn of_detectors(manager: &Value) -> Option<String> {
    detectors(manager).iter().find_map(|detector| {
        let config = field(detector, "typed_config");
        if let Some(header) = field(config, "header_name").as_str() {
            return Some(of_custom_header(header));
        }
        let has_ranges = field(config, "xff_trusted_cidrs").is_object();
        let may_take_last_entry = has_ranges || (mentions(config, "XffConfig") && !has_hops(config));
        (may_take_last_entry && field(config, "skip_xff_append") != false).then(|| {
            let setting = if has_ranges { "xff_trusted_cidrs" } else { "the xff extension" };
            format!("addresses from {setting} {UNTRUSTED}; set `skip_xff_append: false` in its typed_config")
        })
    })
}

fn of_envoy_gateway(detection: &Value) -> Option<String> {
    if let Some(header) = detection["customHeader"]["name"].as_str() {
        return Some(of_custom_header(header));
    }
    let forwarded_for = &detection["xForwardedFor"];
    let may_take_last_entry = forwarded_for["numTrustedHops"].as_u64().is_none_or(|hops| hops <= 1);
    (may_take_last_entry && forwarded_for["disableXForwardedForAppend"] == true).then(|| {
        format!("with disableXForwardedForAppend, addresses {UNTRUSTED}; remove it from the ClientTrafficPolicy")
    })
}

/// The filter sees only that the address came from a header, and that it ends `X-Forwarded-For` too.
fn of_custom_header(header: &str) -> String {
    let from = Value::from(format!("header:{}", header.to_ascii_lowercase()));
    format!(
        "Envoy takes addresses from the header {header}, and clients whose X-Forwarded-For ends with the same address \
         would share one counter; set \"client_ip\": {{\"from\": {from}}} in the policy"
    )
}

fn appends_peer(manager: &Value) -> bool {
    let appends = |detector| field(field(detector, "typed_config"), "skip_xff_append") == false;
    (field(manager, "use_remote_address") == true && field(manager, "skip_xff_append") != true)
        || detectors(manager).iter().any(appends)
}

fn detectors(manager: &Value) -> &[Value] {
    items(field(manager, "original_ip_detection_extensions"))
}

fn has_hops(settings: &Value) -> bool {
    field(settings, "xff_num_trusted_hops").as_u64().is_some_and(|hops| hops > 0)
}
