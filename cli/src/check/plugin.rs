//! Finds the policies in Envoy, Istio and Envoy Gateway configuration.

use serde_json::Value;
use tidegate::policy::{Policy, Problem};

use super::tree::{field, items, mentions};

pub struct Plugin<'a> {
    /// Of its policy, within the document.
    pub place: String,
    /// The object that holds the policy, the module and the environment.
    pub settings: &'a Value,
    pub host: Host<'a>,
    configuration: &'a Value,
}

#[derive(Clone, Copy)]
pub enum Host<'a> {
    /// With its connection manager and its position among the HTTP filters, where the file has them.
    Envoy(Option<(&'a Value, usize)>),
    /// With the resource's `spec`.
    Istio(&'a Value),
    EnvoyGateway,
}

/// Anything else is taken for a policy, so that a mistaken one gets a policy's errors.
pub fn is_proxy_configuration(document: &Value) -> bool {
    let signs = [
        "apiVersion",
        "kind",
        "admin",
        "node",
        "static_resources",
        "dynamic_resources",
        "resources",
        "configs",
        "stats_config",
        "@type",
        "typed_config",
        "http_filters",
        "filter_chains",
        "clusters",
        "vm_config",
    ];
    let has_sign = |value| signs.iter().any(|sign| !field(value, sign).is_null());
    document.is_null()
        || (document.get("rules").is_none() && has_sign(document))
        || items(document).iter().any(has_sign)
}

pub fn find(document: &Value) -> Vec<Plugin<'_>> {
    let mut plugins = Vec::new();
    walk(document, "", None, &mut plugins);
    plugins.retain(Plugin::is_tidegate);
    plugins
}

fn walk<'a>(
    value: &'a Value,
    place: &str,
    chain: Option<(&'a Value, usize)>,
    found: &mut Vec<Plugin<'a>>,
) {
    let within =
        |name: &str| if place.is_empty() { name.to_owned() } else { format!("{place}.{name}") };
    let mut add = |holder: &str, settings: &'a Value, name: &str, host| {
        let place = within(&format!("{holder}{name}"));
        found.push(Plugin { place, settings, host, configuration: field(settings, name) });
    };
    let spec = &value["spec"];
    match value["kind"].as_str() {
        Some("WasmPlugin") => add("spec.", spec, "pluginConfig", Host::Istio(spec)),
        Some("TrafficExtension") => {
            add("spec.wasm.", &spec["wasm"], "pluginConfig", Host::Istio(spec))
        }
        Some("EnvoyExtensionPolicy") => {
            for (index, wasm) in items(&spec["wasm"]).iter().enumerate() {
                add(&format!("spec.wasm[{index}]."), wasm, "config", Host::EnvoyGateway);
            }
        }
        _ if field(value, "vm_config").is_object() => {
            add("", value, "configuration", Host::Envoy(chain))
        }
        _ => {
            for (index, item) in items(value).iter().enumerate() {
                walk(item, &format!("{place}[{index}]"), chain, found);
            }
            for (name, child) in value.as_object().into_iter().flatten() {
                if !std::ptr::eq(child, field(value, "http_filters")) {
                    walk(child, &within(name), chain, found);
                    continue;
                }
                for (index, filter) in items(child).iter().enumerate() {
                    walk(filter, &within(&format!("{name}[{index}]")), Some((value, index)), found);
                }
            }
        }
    }
}

impl Plugin<'_> {
    /// Other plugins may stand beside it, and its module may have been renamed.
    fn is_tidegate(&self) -> bool {
        mentions(self.settings, "tidegate")
            || ["rules", "limits"].iter().all(|word| mentions(self.configuration, word))
    }

    /// The policy as it is written.
    pub fn policy_json(&self) -> Value {
        match (self.host, self.configuration["value"].as_str()) {
            (Host::Envoy(_), Some(text)) => serde_json::from_str(text).unwrap_or_default(),
            _ => self.configuration.clone(),
        }
    }

    /// The setting that lists the variables of the plugin's VM, and its name.
    pub fn environment(&self) -> (&Value, &'static str) {
        match self.host {
            Host::Envoy(_) => (
                field(field(self.settings, "vm_config"), "environment_variables"),
                "vm_config.environment_variables.host_env_keys",
            ),
            Host::Istio(_) => (&self.settings["vmConfig"]["env"], "vmConfig.env"),
            Host::EnvoyGateway => (&self.settings["env"], "env.hostKeys"),
        }
    }

    pub fn lists_variable(&self, variable: &str) -> bool {
        self.environment().0.to_string().contains(&format!("\"{variable}\""))
    }

    pub fn compile(&self) -> Result<Policy, Vec<Problem>> {
        let name = self.settings["name"].as_str();
        let refuse = |place: &str, message: &str| {
            Err(vec![Problem { place: place.into(), message: message.into() }])
        };
        if self.configuration.is_null() {
            return refuse("policy", "is missing; put it here");
        }
        let Host::Envoy(_) = self.host else { return Policy::from_value(self.configuration, name) };
        let is_string = self.configuration["@type"]
            .as_str()
            .is_some_and(|it| it.ends_with("/google.protobuf.StringValue"));
        match self.configuration["value"].as_str() {
            Some(text) if is_string => Policy::from_json(text.as_bytes(), name),
            _ if is_string => refuse(
                "value",
                "must be a string; write `value: |` and the policy as JSON below it",
            ),
            _ => refuse(
                "@type",
                "must be type.googleapis.com/google.protobuf.StringValue, with the policy as JSON text in `value`; \
                 a Struct reaches the filter as protobuf",
            ),
        }
    }
}
