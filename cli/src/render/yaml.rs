//! Writes YAML from templates, so that it keeps its order and its comments.

use serde_json::Value;

/// Replaces each `${name}` with YAML, whose later lines are indented like the template's line. A
/// line whose value is empty is left out. Values are never searched for names.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let fill_line = |line: &str| {
        let Some((before, rest)) = line.split_once("${") else { return Some(line.to_owned()) };
        let (name, after) = rest.split_once('}').expect("a template closes its names");
        let (_, value) = values.iter().find(|(known, _)| *known == name).expect(name);
        let new_line = format!("\n{}", &before[..before.len() - before.trim_start().len()]);
        let value = value.trim_end().replace('\n', &new_line);
        (!value.is_empty()).then(|| format!("{before}{value}{after}"))
    };
    template.lines().filter_map(fill_line).collect::<Vec<_>>().join("\n")
}

/// The template filled with one piece of text as `${text}`, or nothing when there is none.
pub fn optional(template: &str, value: Option<&str>) -> String {
    value.map(|value| fill(template, &[("text", &text(value))])).unwrap_or_default()
}

/// A quoted scalar on one line.
pub fn text(value: &str) -> String {
    json(&value.into())
}

/// JSON that is also YAML, in which these characters would end a line or be refused.
pub fn json(value: &Value) -> String {
    let mut escaped = String::new();
    for character in format!("{value:#}").chars() {
        match character {
            '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                escaped += &format!("\\u{:04x}", u32::from(character));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}
