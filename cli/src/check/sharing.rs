//! What two filters share by accident: counters, or the environment of a VM.

use std::collections::BTreeMap;
use std::{ptr, slice};

use serde_json::Value;
use tidegate::policy::Policy;

use super::plugin::{Host, Plugin};
use super::tree::field;

/// A plugin whose policy is valid.
pub struct Loaded<'a> {
    origin: String,
    document: &'a Value,
    plugin: Plugin<'a>,
    policy: Policy,
    /// Each rule as it is written, by its name.
    rules: BTreeMap<String, Value>,
}

pub fn warnings(all: &[Loaded]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (index, later) in all.iter().enumerate() {
        for earlier in all[..index].iter().filter(|it| !it.is_same_resource(later)) {
            warnings.extend(counters(earlier, later));
            warnings.extend(environment(earlier, later));
            warnings.extend(environment(later, earlier));
        }
    }
    warnings
}

fn counters(earlier: &Loaded, later: &Loaded) -> Vec<String> {
    if earlier.policy.name != later.policy.name {
        return Vec::new();
    }
    let shares_memory = earlier.may_share_data(later);
    let is_in_series = earlier.sees_same_requests(later);
    let warning = |(name, rule): (&String, &Value)| {
        let other = earlier.rules.get(name)?;
        let is_shared = match (earlier.database(name), later.database(name)) {
            (None, None) => shares_memory,
            (one, other) => one == other,
        };
        let effect = match (rule == other, is_in_series) {
            _ if !is_shared => return None,
            (true, false) => return None,
            (true, true) => "each request is counted twice",
            (false, _) => "requests to one can use up the other's limit, although the rules differ",
        };
        Some(format!(
            "{}: the policy \"{}\" with the rule \"{name}\" is also in {}; counters go by these two names, so {effect}; \
             give one policy another `name`",
            later.origin, later.policy.name, earlier.origin
        ))
    };
    later.rules.iter().filter_map(warning).collect()
}

fn environment(reader: &Loaded, other: &Loaded) -> Option<String> {
    let variable = reader.policy.redis.as_ref()?.password_env.as_ref()?;
    let may_be_hidden = reader.plugin.lists_variable(variable)
        && !other.plugin.lists_variable(variable)
        && reader.may_share_vm(other);
    may_be_hidden.then(|| {
        format!(
            "{}: before Envoy 1.39, this plugin shares a VM and its environment with {}, which then may not see Redis's password; \
             list {variable} in {} here too",
            other.origin,
            reader.origin,
            other.plugin.environment().1
        )
    })
}

impl<'a> Loaded<'a> {
    pub fn new(origin: String, document: &'a Value, plugin: Plugin<'a>, policy: Policy) -> Self {
        let json = plugin.policy_json();
        let rules = json["rules"].as_array().map_or(slice::from_ref(&json["rules"]), Vec::as_slice);
        let named = |rule: &Value| Some((rule["name"].as_str()?.to_owned(), rule.clone()));
        Self { origin, document, plugin, policy, rules: rules.iter().filter_map(named).collect() }
    }

    /// The Redis database that counts this rule, if one does.
    fn database(&self, rule: &str) -> Option<(&str, u32)> {
        let redis = self.policy.redis.as_ref()?;
        let index = self.policy.rules.binary_search_by(|it| it.name.as_str().cmp(rule)).ok()?;
        self.policy.rules[index].fleet.then_some((&redis.cluster, redis.database))
    }

    /// Two versions of one Kubernetes resource never run together.
    fn is_same_resource(&self, other: &Self) -> bool {
        let identity = |it: &Self| {
            ["/kind", "/metadata/namespace", "/metadata/name"].map(|at| it.document.pointer(at))
        };
        !ptr::eq(self.document, other.document)
            && self.document.pointer("/metadata/name").is_some()
            && identity(self) == identity(other)
    }

    /// Whether both may run in one proxy under one `vm_id`. Istio sets none, and Envoy Gateway gives
    /// each plugin its own.
    fn may_share_data(&self, other: &Self) -> bool {
        match (self.plugin.host, other.plugin.host) {
            (Host::Envoy(_), Host::Envoy(_)) => {
                let is_bootstrap = |it: &Self| !field(it.document, "static_resources").is_null();
                let are_two_proxies = is_bootstrap(self)
                    && is_bootstrap(other)
                    && !ptr::eq(self.document, other.document);
                !are_two_proxies && self.vm_setting("vm_id") == other.vm_setting("vm_id")
            }
            (Host::Istio(one), Host::Istio(another)) => {
                let namespaces = [self.namespace(), other.namespace()];
                (namespaces[0] == namespaces[1] || namespaces.contains(&Some("istio-system")))
                    && may_choose_same_pods(one, another)
            }
            _ => false,
        }
    }

    fn may_share_vm(&self, other: &Self) -> bool {
        self.may_share_data(other)
            && self.plugin.settings["url"] == other.plugin.settings["url"]
            && ["code", "configuration"]
                .iter()
                .all(|it| self.vm_setting(it) == other.vm_setting(it))
    }

    fn sees_same_requests(&self, other: &Self) -> bool {
        match (self.plugin.host, other.plugin.host) {
            (Host::Envoy(Some((one, _))), Host::Envoy(Some((another, _)))) => ptr::eq(one, another),
            (Host::Istio(one), Host::Istio(another)) => {
                let targets = ["selector", "targetRef", "targetRefs", "match"];
                self.namespace() == other.namespace()
                    && targets.iter().all(|name| one[name] == another[name])
            }
            (Host::EnvoyGateway, Host::EnvoyGateway) => ptr::eq(self.document, other.document),
            _ => false,
        }
    }

    fn namespace(&self) -> Option<&str> {
        self.document["metadata"]["namespace"].as_str()
    }

    fn vm_setting(&self, name: &str) -> &Value {
        field(field(self.plugin.settings, "vm_config"), name)
    }
}

/// A selector that only adds labels to another chooses some of the same pods. Selectors on
/// unrelated labels, such as a gateway's and an application's, are taken to choose different ones.
fn may_choose_same_pods(one: &Value, other: &Value) -> bool {
    let is_within = |wide: &Value, narrow: &Value| {
        let mut labels = wide["selector"]["matchLabels"].as_object().into_iter().flatten();
        labels.all(|(name, value)| narrow["selector"]["matchLabels"][name] == *value)
    };
    ["targetRef", "targetRefs"].iter().all(|name| one[name] == other[name])
        && (is_within(one, other) || is_within(other, one))
}
