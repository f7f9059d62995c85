//! An aggregator's address, as people type it.

use url::Url;

/// The port that an aggregator listens on unless told otherwise.
pub const DEFAULT_PORT: u16 = 7450;

/// Text that cannot be an aggregator's address.
#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not an aggregator's address: {problem}; write it like http://127.0.0.1:{DEFAULT_PORT}")]
pub struct AddressError {
    text: String,
    problem: String,
}

/// Turns `host`, `host:port` or a URL into `scheme://host:port`.
pub fn server_url(text: &str) -> Result<String, AddressError> {
    let text = text.trim();
    let invalid = |problem: &str| AddressError {
        // What comes before an `@` may be a password.
        text: text.rsplit('@').next().unwrap_or(text).to_owned(),
        problem: problem.to_owned(),
    };
    let has_scheme = text.contains("://");
    // A scheme with no default port, so that an explicit `:80` is not dropped.
    let url = Url::parse(&if has_scheme { text.to_owned() } else { format!("bare://{text}") })
        .map_err(|error| invalid(&error.to_string()))?;
    let scheme = if has_scheme { url.scheme() } else { "http" };
    if !matches!(scheme, "http" | "https") {
        return Err(invalid("the scheme must be http or https"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(invalid("it must not hold credentials"));
    }
    if !url.path().trim_matches('/').is_empty() || url.query().is_some() {
        return Err(invalid("it must not have a path"));
    }
    let host = url.host_str().filter(|host| !host.is_empty()).ok_or_else(|| invalid("it has no host"))?;
    // Under the made-up scheme, any text passes for a host.
    let host = url::Host::parse(host).map_err(|error| invalid(&error.to_string()))?;
    Ok(format!("{scheme}://{host}:{}", url.port_or_known_default().unwrap_or(DEFAULT_PORT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scheme_and_port_are_filled_in() {
        for (text, url) in [
            ("box", "http://box:7450"),
            ("box:80/", "http://box:80"),
            ("http://box", "http://box:80"),
            (" https://box/ ", "https://box:443"),
            ("[::1]:9", "http://[::1]:9"),
        ] {
            assert_eq!(server_url(text).unwrap(), url);
        }
    }

    #[test]
    fn mistakes_are_named_and_passwords_are_not() {
        for (text, problem) in [
            ("zk://box", "scheme"),
            ("box:7450/v1/usage", "path"),
            ("", "host"),
            ("me:secret@box", "credentials"),
        ] {
            let message = server_url(text).unwrap_err().to_string();
            assert!(message.contains(problem) && !message.contains("secret"), "{message}");
        }
    }
}
