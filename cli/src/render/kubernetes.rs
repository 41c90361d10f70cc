//! What the resources of Istio and of Envoy Gateway have in common.

use anyhow::{Result, ensure};
use tidegate::policy::Policy;

use super::Notes;
use super::yaml::{fill, text};

const PLACEHOLDER_IMAGE: &str =
    concat!("registry.example.com/tidegate:", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub struct Deployment {
    /// The image that `make dist` builds, where you pushed it
    #[arg(long, value_name = "REGISTRY/NAME:TAG", value_parser = image)]
    image: Option<String>,
    /// The Secret that holds the registry's credentials
    #[arg(long, value_name = "SECRET", value_parser = name)]
    pub pull_secret: Option<String>,
    /// The name of the resources [default: tidegate-POLICY]
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// Refuse all traffic while the module cannot be fetched or has failed [default: let it pass, unlimited]
    #[arg(long)]
    pub fail_closed: bool,
}

impl Deployment {
    pub fn image_url(&self, notes: &mut Notes) -> String {
        let image = self.image.as_deref().unwrap_or_else(|| {
            notes.push(format!("{PLACEHOLDER_IMAGE} is a placeholder, and nothing is limited with it; name your image with --image"));
            PLACEHOLDER_IMAGE
        });
        text(&format!("oci://{image}"))
    }

    pub fn name(&self, policy: &Policy) -> String {
        let wanted = self.name.clone().unwrap_or_else(|| format!("tidegate-{}", policy.name));
        if name(&wanted).is_ok() {
            return wanted;
        }
        // The hash keeps the resources of `a_b` from replacing those of `A B`.
        let words = wanted.split(|character: char| !character.is_ascii_alphanumeric());
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        format!("{:.54}-{:08x}", words.join("-").to_ascii_lowercase(), policy.id.low as u32)
    }
}

/// Resources that share a name and a namespace.
pub struct Resources<'a> {
    pub name: String,
    pub namespace: &'a str,
}

impl Resources<'_> {
    /// Fills a template that has `${metadata}`.
    pub fn one(&self, template: &str, values: &[(&str, &str)]) -> String {
        let metadata = format!(
            "metadata:\n  name: {}\n  namespace: {}",
            text(&self.name),
            text(self.namespace)
        );
        fill(template, &[values, &[("metadata", &metadata)]].concat())
    }
}

pub fn gateway_reference(gateway: &str) -> String {
    format!("{{group: gateway.networking.k8s.io, kind: Gateway, name: {}}}", text(gateway))
}

/// Parses the name of a resource or a namespace.
pub fn name(written: &str) -> Result<String> {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_plain)
            && label.ends_with(is_plain)
            && label.split('-').flat_map(str::chars).all(is_plain)
    };
    ensure!(
        written.len() <= 253 && written.split('.').all(is_label),
        "a Kubernetes name is up to 253 lower-case letters and digits, with '-' or '.' between them"
    );
    Ok(written.into())
}

fn image(written: &str) -> Result<String> {
    let image = ["oci://", "docker://"]
        .iter()
        .find_map(|scheme| written.strip_prefix(scheme))
        .unwrap_or(written);
    let is_reference =
        image.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._/:@".contains(&byte));
    ensure!(
        is_reference && !image.is_empty() && !image.contains("://"),
        "write an image's name, such as {PLACEHOLDER_IMAGE}"
    );
    Ok(image.into())
}
