//! Copies a wasm module without the proxy-wasm callbacks that Tidegate does not use.
//!
//! The SDK exports every callback, and Envoy enters the VM for each one that is exported: once for
//! every chunk of every body, for example.

use anyhow::{Context, Result, bail};
use wasm_encoder::{ExportKind, ExportSection, Module, RawSection};
use wasmparser::{ExportSectionReader, ExternalKind, Parser, Payload};

const USED_CALLBACKS: [&str; 9] = [
    "proxy_on_memory_allocate",
    "proxy_on_context_create",
    "proxy_on_configure",
    "proxy_on_request_headers",
    "proxy_on_response_headers",
    "proxy_on_delete",
    "proxy_on_tick",
    "proxy_on_queue_ready",
    "proxy_on_http_call_response",
];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [input, output] = arguments.as_slice() else {
        bail!("usage: trim INPUT.wasm OUTPUT.wasm");
    };
    let bytes = std::fs::read(input).with_context(|| format!("cannot read {input}"))?;
    let mut module = Module::new();
    for payload in Parser::new(0).parse_all(&bytes) {
        let payload = payload?;
        if let Payload::ExportSection(exports) = payload {
            module.section(&used_exports(exports)?);
        } else if let Some((id, range)) = payload.as_section() {
            let data = &bytes[range.start as usize..range.end as usize];
            module.section(&RawSection { id, data });
        }
    }
    std::fs::write(output, module.finish()).with_context(|| format!("cannot write {output}"))
}

fn used_exports(exports: ExportSectionReader) -> Result<ExportSection> {
    let mut used = ExportSection::new();
    for export in exports {
        let export = export?;
        if export.name.starts_with("proxy_on_") && !USED_CALLBACKS.contains(&export.name) {
            continue;
        }
        let kind = match export.kind {
            ExternalKind::Func => ExportKind::Func,
            ExternalKind::Memory => ExportKind::Memory,
            ExternalKind::Global => ExportKind::Global,
            other => bail!("unexpected export {} of kind {other:?}", export.name),
        };
        used.export(export.name, kind, export.index);
    }
    Ok(used)
}
