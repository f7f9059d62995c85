//! Reads a request message from a URL's query.
//!
//! Each field is a parameter of the same name, and so is each field of the selector. A list is the
//! parameter repeated. `window_seconds=90` may also be written `window=1m30s`.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use prost::{Message, Name};
use prost_reflect::{FieldDescriptor, Kind};
use serde_json::{Map, Value, json};
use sidelight_proto::time::{from_ms, now_ms, parse_duration, parse_time};
use tonic::Status;

use super::reply::HttpError;

/// Extracts a request message from the query.
pub(crate) struct Params<M>(pub(crate) M);

impl<M: Message + Name + Default, S: Sync> FromRequestParts<S> for Params<M> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, HttpError> {
        Ok(Self(parse(parts.uri.query().unwrap_or(""), &[])?))
    }
}

/// `others` names parameters that are no field, which the route reads itself.
pub(crate) fn parse<M: Message + Name + Default>(query: &str, others: &[&str]) -> Result<M, Status> {
    let parameters = parameters::<M>();
    let (mut request, mut selector) = (Map::new(), Map::new());
    for (name, text) in
        form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| !others.contains(&&**name))
    {
        let is_named = |field: &FieldDescriptor| field.name() == name || short_name(field) == name;
        let Some((in_selector, field)) = parameters.iter().find(|(_, field)| is_named(field)) else {
            let choices: Vec<_> =
                parameters.iter().map(|(_, field)| short_name(field)).chain(others.to_vec()).collect();
            let message = format!("unknown parameter {name:?}; the choices are {}", choices.join(", "));
            return Err(Status::invalid_argument(message));
        };
        let object = if *in_selector { &mut selector } else { &mut request };
        set(object, field, &text)
            .map_err(|problem| Status::invalid_argument(format!("{name}: {problem}")))?;
    }
    if !selector.is_empty() {
        request.insert("selector".into(), selector.into());
    }
    sidelight_proto::json::from_value(request.into())
        .map_err(|error| Status::invalid_argument(error.to_string()))
}

/// Each field, with whether it is the selector's.
fn parameters<M: Name>() -> Vec<(bool, FieldDescriptor)> {
    let flatten = |field: FieldDescriptor| match field.kind() {
        Kind::Message(selector) if field.name() == "selector" => {
            selector.fields().map(|field| (true, field)).collect()
        }
        _ => vec![(false, field)],
    };
    sidelight_proto::json::descriptor::<M>().fields().flat_map(flatten).collect()
}

fn short_name(field: &FieldDescriptor) -> &str {
    field.name().strip_suffix("_seconds").unwrap_or(field.name())
}

fn set(object: &mut Map<String, Value>, field: &FieldDescriptor, text: &str) -> Result<(), String> {
    if !field.is_list() {
        let before = object.insert(field.name().into(), value(field, text)?);
        return before.map_or(Ok(()), |_| Err("it is given twice; give it once".into()));
    }
    // Ids may hold commas, so only lists of our own words or of numbers are split at them.
    let items: Vec<&str> = match (field.name(), field.kind()) {
        ("group_by", _) | (_, Kind::Double | Kind::Enum(_)) => {
            text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
        }
        _ => vec![text],
    };
    if let Value::Array(list) = object.entry(field.name()).or_insert(json!([])) {
        for item in items {
            list.push(value(field, item)?);
        }
    }
    Ok(())
}

fn value(field: &FieldDescriptor, text: &str) -> Result<Value, String> {
    let not = |expected: &str| format!("{text:?} is not {expected}");
    match field.kind() {
        Kind::Bool => match text {
            "" | "true" | "1" => Ok(true.into()),
            "false" | "0" => Ok(false.into()),
            _ => Err(not("true or false")),
        },
        Kind::Double if field.name().ends_with("_seconds") => parse_duration(text)
            .map(|duration| duration.as_secs_f64().into())
            .map_err(|error| error.to_string()),
        Kind::Double => {
            text.parse::<f64>().ok().filter(|n| n.is_finite()).map(Value::from).ok_or(not("a number"))
        }
        Kind::Uint32 => {
            text.parse::<u32>().map(Value::from).map_err(|_| not("a whole number from 0 to 4294967295"))
        }
        Kind::Uint64 => text.parse::<u64>().map(Value::from).map_err(|_| not("a whole number of 0 or more")),
        Kind::Message(_) => {
            // The + of a time zone offset becomes a space unless it is escaped.
            let now = now_ms();
            let ms = parse_time(text, now)
                .or_else(|error| parse_time(&text.replace(' ', "+"), now).map_err(|_| error));
            ms.map(|ms| from_ms(ms).to_string().into()).map_err(|error| error.to_string())
        }
        Kind::Enum(choices) => sidelight_proto::json::parse_enum(&choices, text).map(Value::from),
        _ => Ok(text.into()),
    }
}
