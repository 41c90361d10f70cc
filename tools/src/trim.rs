//! Copies a wasm module without the proxy-wasm callbacks that Tidegate does not use, and without
//! the code that can then never run.
//!
//! The SDK exports every callback, and Envoy enters the VM for each one that is exported: once for
//! every chunk of every body, for example. The SDK also gives each kind of context its own copy of
//! every trait method, which the linker keeps because a vtable names it.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use wasm_encoder::{
    CodeSection, ConstExpr, ElementSection, Elements, ExportKind, ExportSection, Function, Module,
    RawSection,
};
use wasmparser::{
    Element, ElementItems, ElementKind, Export, ExternalKind, FunctionBody, Operator, Parser,
    Payload,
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

pub fn trim(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut program = Program::read(bytes)?;
    program
        .exports
        .retain(|it| !it.name.starts_with("proxy_on_") || USED_CALLBACKS.contains(&it.name));
    program.share_identical_methods();

    let mut module = Module::new();
    for payload in Parser::new(0).parse_all(bytes) {
        let payload = payload?;
        let Some((id, range)) = payload.as_section() else { continue };
        let data = &bytes[range.start as usize..range.end as usize];
        match payload {
            Payload::ExportSection(_) => module.section(&program.export_section()?),
            Payload::ElementSection(_) => module.section(&program.element_section()),
            Payload::CodeSectionStart { .. } => module.section(&program.code_section()?),
            _ => module.section(&RawSection { id, data }),
        };
    }
    Ok(module.finish())
}

/// A module's functions, and the ways into them.
#[derive(Default)]
struct Program<'a> {
    /// Imported functions are numbered first.
    imports: u32,
    types: Vec<u32>,
    bodies: Vec<FunctionBody<'a>>,
    exports: Vec<Export<'a>>,
    /// What function pointers and vtables point to: runs of functions, each with its offset.
    table: Vec<(i32, Vec<u32>)>,
}

impl<'a> Program<'a> {
    fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut program = Self::default();
        for payload in Parser::new(0).parse_all(bytes) {
            match payload? {
                // A proxy-wasm module imports nothing but functions.
                Payload::ImportSection(all) => program.imports = all.into_imports().count() as u32,
                Payload::FunctionSection(all) => {
                    program.types = all.into_iter().collect::<Result<_, _>>()?
                }
                Payload::ExportSection(all) => {
                    program.exports = all.into_iter().collect::<Result<_, _>>()?
                }
                Payload::ElementSection(all) => {
                    program.table =
                        all.into_iter().map(|it| table_run(it?)).collect::<Result<_>>()?
                }
                Payload::CodeSectionEntry(body) => program.bodies.push(body),
                Payload::StartSection { .. } => bail!("unexpected start function"),
                _ => {}
            }
        }
        Ok(program)
    }

    /// Points the table at one copy of each function. Pointers are places in the table, so they
    /// stay distinct.
    fn share_identical_methods(&mut self) {
        let mut first_copies = HashMap::new();
        for function in self.table.iter_mut().flat_map(|(_, functions)| functions) {
            if let Some(own) = function.checked_sub(self.imports) {
                let code = (self.types[own as usize], self.bodies[own as usize].as_bytes());
                *function = *first_copies.entry(code).or_insert(*function);
            }
        }
    }

    /// The functions that the exports and the table lead to.
    fn reachable(&self) -> Result<HashSet<u32>> {
        let exported = self.exports.iter().filter(|export| export.kind == ExternalKind::Func);
        let mut unvisited = Vec::from_iter(exported.map(|export| export.index));
        unvisited.extend(self.table.iter().flat_map(|(_, functions)| functions));
        let mut reached = HashSet::new();
        while let Some(function) = unvisited.pop() {
            let Some(own) = function.checked_sub(self.imports).filter(|_| reached.insert(function))
            else {
                continue;
            };
            for operator in self.bodies[own as usize].get_operators_reader()? {
                if let Operator::Call { function_index }
                | Operator::ReturnCall { function_index }
                | Operator::RefFunc { function_index } = operator?
                {
                    unvisited.push(function_index);
                }
            }
        }
        Ok(reached)
    }

    fn export_section(&self) -> Result<ExportSection> {
        let mut section = ExportSection::new();
        for export in &self.exports {
            let kind = match export.kind {
                ExternalKind::Func => ExportKind::Func,
                ExternalKind::Memory => ExportKind::Memory,
                other => bail!("unexpected export {} of kind {other:?}", export.name),
            };
            section.export(export.name, kind, export.index);
        }
        Ok(section)
    }

    fn element_section(&self) -> ElementSection {
        let mut section = ElementSection::new();
        for (offset, functions) in &self.table {
            section.active(
                None,
                &ConstExpr::i32_const(*offset),
                Elements::Functions(functions.into()),
            );
        }
        section
    }

    /// A function that never runs keeps its number, with a body of one instruction.
    fn code_section(&self) -> Result<CodeSection> {
        let reachable = self.reachable()?;
        let mut never_called = Function::new([]);
        never_called.instructions().unreachable().end();
        let mut section = CodeSection::new();
        for (body, function) in self.bodies.iter().zip(self.imports..) {
            match reachable.contains(&function) {
                true => section.raw(body.as_bytes()),
                false => section.function(&never_called),
            };
        }
        Ok(section)
    }
}

fn table_run(element: Element) -> Result<(i32, Vec<u32>)> {
    if let ElementKind::Active { table_index: None | Some(0), offset_expr } = element.kind
        && let Operator::I32Const { value } = offset_expr.get_operators_reader().read()?
        && let ElementItems::Functions(functions) = element.items
    {
        return Ok((value, functions.into_iter().collect::<Result<_, _>>()?));
    }
    bail!("unexpected kind of element segment")
}
