//! What `make dist` writes, here around the debug build of the tool.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::harness::{Rendered, TOOL, run, statuses};
use crate::support::{Request, module, root, tool};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
fn the_archive_and_the_image_work_outside_the_checkout() {
    let folder = tempfile::tempdir().unwrap();
    let cargo = "run --quiet --locked --package tidegate-tools --example package --";
    run(Command::new(env!("CARGO")).current_dir(root()).args(cargo.split(' ')).args([
        &module(),
        Path::new(TOOL),
        folder.path(),
    ]));
    assert_eq!(verified_files(folder.path()).len(), 2);
    check_archive(folder.path());
    check_image(folder.path());
}

fn check_archive(folder: &Path) {
    let release = format!("tidegate-{VERSION}-{}-{}", std::env::consts::OS, std::env::consts::ARCH);
    run(Command::new("tar").current_dir(folder).args(["xzf", &format!("{release}.tar.gz")]));
    let unpacked = folder.join(release);
    let files = verified_files(&unpacked);
    for name in [
        "tidegate",
        "tidegate.wasm",
        "policy.schema.json",
        "envoy/examples/api-plans.json",
        "LICENSE",
    ] {
        assert!(files.iter().any(|file| file == name), "no {name} in {files:?}");
    }
    let envoy = Rendered::start_with(|ports| {
        let mut tool = Command::new(unpacked.join("tidegate"));
        let bootstrap = run(tool
            .current_dir(&unpacked)
            .args(["render", "envoy", "envoy/policy.json"])
            .args(ports));
        assert!(!bootstrap.contains(root().to_str().unwrap()));
        bootstrap
    });
    assert_eq!(statuses(envoy.port, &Request::post("/login"), 6), [200, 200, 200, 200, 200, 429]);
}

/// Skopeo, which pushes the image, checks every digest as it copies.
fn check_image(folder: &Path) {
    let image = format!("oci-archive:tidegate-{VERSION}-image.tar");
    run(Command::new(tool("get-skopeo")).current_dir(folder).args([
        "--insecure-policy",
        "copy",
        &image,
        "dir:copy",
    ]));
    let manifest: Value =
        serde_json::from_slice(&fs::read(folder.join("copy/manifest.json")).unwrap()).unwrap();
    let layer = manifest["layers"].as_array().unwrap().last().unwrap();
    assert_eq!(layer["mediaType"], "application/vnd.oci.image.layer.v1.tar+gzip");
    let blob = layer["digest"].as_str().unwrap().replace("sha256:", "copy/");
    run(Command::new("tar").current_dir(folder).args(["xzf", &blob, "plugin.wasm"]));
    assert!(fs::read(folder.join("plugin.wasm")).unwrap() == fs::read(module()).unwrap());
}

fn verified_files(folder: &Path) -> Vec<String> {
    let verify = |line: &str| {
        let (listed, name) = line.split_once("  ").unwrap();
        let digest = Sha256::digest(fs::read(folder.join(name)).unwrap());
        assert!(
            digest
                .iter()
                .enumerate()
                .all(|(at, &byte)| u8::from_str_radix(&listed[2 * at..][..2], 16) == Ok(byte)),
            "{name}"
        );
        name.to_owned()
    };
    fs::read_to_string(folder.join("SHA256SUMS")).unwrap().lines().map(verify).collect()
}
