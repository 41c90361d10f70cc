//! `tidegate module`, as users run it.

use std::fs;
use std::process::Command;

use crate::run;

#[test]
fn it_writes_the_module_that_make_builds() {
    let built = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../dist/tidegate.wasm")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let [to_file, to_output] = ["tidegate.wasm", "-"].map(|file| {
        let mut tool = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        tool.current_dir(&folder).args(["module", file]).output().unwrap()
    });
    assert!(to_file.status.success() && to_file.stdout.is_empty());
    assert!(fs::read(folder.path().join("tidegate.wasm")).unwrap() == built);
    assert!(to_output.stdout == built);
}

#[test]
fn it_names_a_file_that_it_cannot_write() {
    let (passed, _, errors) = run("module absent/tidegate.wasm", "");
    assert!(!passed && errors.contains("cannot write absent/tidegate.wasm"), "{errors}");
}
