//! Copies a wasm module without the proxy-wasm callbacks that Tidegate does not use.
//!
//! The SDK exports every callback, and Envoy enters the VM for each one that is exported: once for
//! every chunk of every body, for example.

use anyhow::{Context, Result, bail};
use wasm_encoder::{CodeSection, ExportKind, ExportSection, Function, Module, RawSection};
use wasmparser::{
    BinaryReader, CodeSectionReader, ExportSectionReader, ExternalKind, Parser, Payload,
};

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
    let mut unused = Vec::new();
    let mut imported_functions = 0;
    for payload in Parser::new(0).parse_all(&bytes) {
        let payload = payload?;
        let Some((id, range)) = payload.as_section() else { continue };
        let data = &bytes[range.start as usize..range.end as usize];
        match payload {
            Payload::ExportSection(exports) => module.section(&used_exports(exports, &mut unused)?),
            Payload::CodeSectionStart { .. } => {
                module.section(&used_code(data, imported_functions, &unused)?)
            }
            // A proxy-wasm module imports nothing but functions.
            Payload::ImportSection(imports) => {
                imported_functions = imports.into_imports().count() as u32;
                module.section(&RawSection { id, data })
            }
            _ => module.section(&RawSection { id, data }),
        };
    }
    std::fs::write(output, module.finish()).with_context(|| format!("cannot write {output}"))
}

/// Adds the functions that nothing exports any more to `unused`.
fn used_exports(exports: ExportSectionReader, unused: &mut Vec<u32>) -> Result<ExportSection> {
    let mut section = ExportSection::new();
    let mut used = Vec::new();
    for export in exports {
        let export = export?;
        let kind = match export.kind {
            ExternalKind::Func => ExportKind::Func,
            ExternalKind::Memory => ExportKind::Memory,
            other => bail!("unexpected export {} of kind {other:?}", export.name),
        };
        if export.name.starts_with("proxy_on_") && !USED_CALLBACKS.contains(&export.name) {
            unused.push(export.index);
        } else {
            used.push(export.index);
            section.export(export.name, kind, export.index);
        }
    }
    unused.retain(|index| !used.contains(index));
    Ok(section)
}

/// Only the host calls a callback, so the body of an unused one can go.
fn used_code(code: &[u8], first_index: u32, unused: &[u32]) -> Result<CodeSection> {
    let mut never_called = Function::new([]);
    never_called.instructions().unreachable().end();
    let mut section = CodeSection::new();
    for (body, index) in
        CodeSectionReader::new(BinaryReader::new(code, 0))?.into_iter().zip(first_index..)
    {
        if unused.contains(&index) {
            section.function(&never_called);
        } else {
            section.raw(body?.as_bytes());
        }
    }
    Ok(section)
}
