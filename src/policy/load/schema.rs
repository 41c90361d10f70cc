//! The JSON Schema of a policy, generated from the grammar.

use serde_json::{Map, Value, json};

use super::field::{Field, Shape};
use super::grammar::PolicyFields;
use super::sources::{NAMED, PLAIN};
use crate::algorithm::MAX_AMOUNT;

/// It describes the usual spelling of each value. The loader accepts more, and checks more.
pub fn schema() -> Value {
    let mut definitions = Map::new();
    let mut root = object(PolicyFields::FIELDS, &mut definitions);
    root["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    root["title"] = "Tidegate policy".into();
    root["$defs"] = definitions.into();
    root
}

fn object(fields: &[Field], definitions: &mut Map<String, Value>) -> Value {
    let mut properties = Map::new();
    for field in fields {
        let mut property = describe(field.shape, definitions);
        property["description"] = field.about.into();
        properties.insert(field.name.into(), property);
    }
    let required: Vec<_> = fields.iter().filter(|it| it.is_required).map(|it| it.name).collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn describe(shape: Shape, definitions: &mut Map<String, Value>) -> Value {
    match shape {
        Shape::Text => json!({"type": ["string", "number", "boolean"]}),
        Shape::Flag => json!({"type": "boolean"}),
        Shape::Amount => describe(Shape::Integer(0, MAX_AMOUNT), definitions),
        Shape::Integer(least, most) => {
            json!({"type": "integer", "minimum": least, "maximum": most})
        }
        Shape::Share => json!({"type": "number", "minimum": 0, "maximum": 1}),
        Shape::Duration => {
            json!({"type": ["string", "number"], "minimum": 0, "examples": ["1s", "1m", "1h", "1d"]})
        }
        Shape::Offset => {
            json!({"type": "string", "pattern": "^[+-](0[0-9]|1[0-4]):[0-5][0-9]$", "examples": ["+09:00"]})
        }
        Shape::Size => json!({"type": ["string", "integer"], "examples": ["64MiB"]}),
        Shape::Status => {
            json!({"type": ["integer", "string"], "minimum": 100, "maximum": 599, "pattern": "^[1-5]([0-9]{2}|xx)$"})
        }
        Shape::Word(words) => json!({"enum": words}),
        Shape::Source => {
            let plain = PLAIN.map(|(name, _)| name);
            let pattern =
                format!("^({}|({}|response_header):.+)$", plain.join("|"), NAMED.join("|"));
            let examples =
                plain.map(String::from).into_iter().chain(NAMED.map(|name| format!("{name}:NAME")));
            json!({"type": "string", "pattern": pattern, "examples": examples.collect::<Vec<_>>()})
        }
        Shape::List(item) => {
            let item = describe(*item, definitions);
            json!({"anyOf": [{"type": "array", "items": item}, item]})
        }
        Shape::Map(value) => {
            json!({"type": "object", "additionalProperties": describe(*value, definitions)})
        }
        Shape::Either(first, second) => {
            json!({"anyOf": [describe(*first, definitions), describe(*second, definitions)]})
        }
        Shape::Object(name, fields) => {
            let definition = object(fields, definitions);
            definitions.insert(name.into(), definition);
            json!({"$ref": format!("#/$defs/{name}")})
        }
    }
}
