//! Writes the release archive, the module's OCI image, and their checksums.
//!
//! The same inputs give the same bytes: entries are sorted, and carry no time or owner.

use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::fs;
use std::io::Write;
use std::path::{self, Path};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const TOOL: &str = "tidegate";

/// Contents by path.
type Files = BTreeMap<String, Vec<u8>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [module, tool, folder] = arguments.as_slice() else {
        bail!("usage: package MODULE TOOL OUTPUT_FOLDER");
    };
    let module = read(module.as_ref())?;
    let release = format!("tidegate-{VERSION}-{OS}-{ARCH}");
    let (archive_name, image_name) =
        (format!("{release}.tar.gz"), format!("tidegate-{VERSION}-image.tar"));
    let mut outputs = Files::from([
        (archive_name.clone(), archive(&release, &module, tool.as_ref())?),
        (image_name.clone(), image(&module)?),
    ]);
    add_checksums(&mut outputs);
    for (name, contents) in outputs {
        let path = Path::new(folder).join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
    }
    println!(
        "Archive: {folder}/{archive_name}\nImage:   {folder}/{image_name}\nPush the image with:"
    );
    println!(
        "  skopeo copy oci-archive:{folder}/{image_name} docker://REGISTRY/tidegate:{VERSION}"
    );
    Ok(())
}

fn archive(release: &str, module: &[u8], tool: &Path) -> Result<Vec<u8>> {
    let schema = Command::new(path::absolute(tool)?).arg("schema").output()?;
    ensure!(
        schema.status.success(),
        "`tidegate schema` failed: {}",
        String::from_utf8_lossy(&schema.stderr)
    );
    let mut files = Files::from([
        (TOOL.into(), read(tool)?),
        ("tidegate.wasm".into(), module.to_vec()),
        ("policy.schema.json".into(), schema.stdout),
    ]);
    for name in ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "docs", "envoy"] {
        add_from_checkout(&mut files, name)?;
    }
    add_checksums(&mut files);
    gzip(&tar(&format!("{release}/"), &files)?)
}

fn add_from_checkout(files: &mut Files, name: &str) -> Result<()> {
    let path = tidegate_tools::root().join(name);
    if !path.is_dir() {
        files.insert(name.into(), read(&path)?);
        return Ok(());
    }
    for entry in fs::read_dir(path)? {
        let child = entry?.file_name().to_string_lossy().into_owned();
        if !child.starts_with('.') {
            add_from_checkout(files, &format!("{name}/{child}"))?;
        }
    }
    Ok(())
}

/// An OCI image layout. Istio and Envoy Gateway take `plugin.wasm` from the last layer.
fn image(module: &[u8]) -> Result<Vec<u8>> {
    let mut files = Files::new();
    let mut add_blob = |kind: &str, contents: Vec<u8>| -> Value {
        let (hash, size) = (sha256(&contents), contents.len());
        files.insert(format!("blobs/sha256/{hash}"), contents);
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{hash}"), "size": size})
    };
    let layer = tar("", &Files::from([("plugin.wasm".into(), module.to_vec())]))?;
    let config = json!({
        "architecture": "wasm",
        "os": "wasip1",
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob("config.v1+json", config.to_string().into()),
        "layers": [add_blob("layer.v1.tar+gzip", gzip(&layer)?)],
    });
    let mut entry = add_blob("manifest.v1+json", manifest.to_string().into());
    entry["annotations"] = json!({"org.opencontainers.image.ref.name": VERSION});
    files.insert(
        "index.json".into(),
        json!({"schemaVersion": 2, "manifests": [entry]}).to_string().into(),
    );
    files.insert("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into());
    tar("", &files)
}

fn tar(prefix: &str, files: &Files) -> Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, contents) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(contents.len() as u64);
        header.set_mode(if name == TOOL { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        // GNU tar warns about a time of 0.
        header.set_mtime(1_000_000_000);
        builder.append_data(&mut header, format!("{prefix}{name}"), contents.as_slice())?;
    }
    Ok(builder.into_inner()?)
}

fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

fn add_checksums(files: &mut Files) {
    let lines: String =
        files.iter().map(|(name, contents)| format!("{}  {name}\n", sha256(contents))).collect();
    files.insert("SHA256SUMS".into(), lines.into());
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
