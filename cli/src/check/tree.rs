//! Looks around in a proxy's configuration.

use serde_json::Value;

/// A field by its protobuf name, which Envoy also accepts in camel case. Null if it is absent.
pub fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let is_named = |key: &str| key == name || key.eq_ignore_ascii_case(&name.replace('_', ""));
    let found = object.as_object().and_then(|object| object.iter().find(|(key, _)| is_named(key)));
    found.map_or(&Value::Null, |(_, value)| value)
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Whether `text` occurs anywhere in `value`, in any letter case.
pub fn mentions(value: &Value, text: &str) -> bool {
    value.to_string().to_lowercase().contains(&text.to_lowercase())
}

/// `value` and everything within it.
pub fn descendants(value: &Value) -> Vec<&Value> {
    let mut all = vec![value];
    let mut next = 0;
    while let Some(&value) = all.get(next) {
        all.extend(
            items(value).iter().chain(value.as_object().into_iter().flat_map(|it| it.values())),
        );
        next += 1;
    }
    all
}
