//! Turns a statement for one row into one for a set of rows, whose values travel as one array for each parameter.
//!
//! PostgreSQL then starts its executor once, which costs more than a row does.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use tokio_postgres::types::Type;

use super::dialect;

/// `types` has each parameter's type, or nothing for one that is NULL in every row. Those get no array.
pub(super) fn translate(sql: &str, types: &[Option<Type>]) -> String {
    static PARAMETER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$([0-9]+)").expect("it is valid"));
    let column =
        |found: &Captures| match found[1].parse::<usize>().ok().and_then(|number| types.get(number - 1)) {
            Some(Some(_)) => format!("given.p{}", &found[1]),
            _ => "NULL".to_owned(),
        };
    let sql = PARAMETER.replace_all(&dialect::translate(sql), column).into_owned();
    let numbers = (1..).zip(types).filter(|(_, kind)| kind.is_some());
    let (arrays, columns): (Vec<_>, Vec<_>) =
        (1..).zip(numbers).map(|(array, (number, _))| (format!("${array}"), format!("p{number}"))).unzip();
    let given = format!("FROM unnest({}) AS given ({})", arrays.join(", "), columns.join(", "));
    if let Some((head, rest)) = sql.split_once("VALUES (") {
        let end = outside_parentheses(rest, ")");
        format!("{head}SELECT {} {given}{}", &rest[..end], &rest[end + 1..])
    } else {
        let (head, condition) = sql.split_at(outside_parentheses(&sql, "WHERE "));
        format!("{head}{given} {condition}")
    }
}

pub(super) fn array_of(element: &Type) -> Type {
    match *element {
        Type::INT8 => Type::INT8_ARRAY,
        Type::FLOAT8 => Type::FLOAT8_ARRAY,
        Type::TEXT => Type::TEXT_ARRAY,
        _ => Type::BYTEA_ARRAY,
    }
}

/// Where `wanted` first stands outside any parentheses that open in `sql`.
fn outside_parentheses(sql: &str, wanted: &str) -> usize {
    let mut depth = 0;
    let is_wanted = |(at, byte): &(usize, u8)| {
        let is_wanted = depth == 0 && sql.as_bytes()[*at..].starts_with(wanted.as_bytes());
        depth += i32::from(*byte == b'(') - i32::from(*byte == b')');
        is_wanted
    };
    sql.bytes().enumerate().find(is_wanted).expect("a set is an INSERT with VALUES or an UPDATE with WHERE").0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inserts_and_updates_take_their_rows_from_arrays() {
        let types = [Some(Type::INT8), None, Some(Type::TEXT)];
        assert_eq!(
            translate("INSERT INTO t (a, b) VALUES (?, f(?, ?)) RETURNING id", &types),
            "INSERT INTO t (a, b) SELECT given.p1, f(NULL, given.p3) FROM unnest($1, $2) AS given (p1, p3) RETURNING id"
        );
        assert_eq!(
            translate("UPDATE t SET a = (SELECT b FROM u WHERE c = ?3) WHERE id = ?1", &types),
            "UPDATE t SET a = (SELECT b FROM u WHERE c = given.p3) FROM unnest($1, $2) AS given (p1, p3) WHERE id = given.p1"
        );
    }
}
