//! Says why a TLS handshake with Mesos failed, and what to set.

use std::error::Error;
use std::io;

use rustls::{AlertDescription as Alert, CertificateError};

use crate::address::Daemon;

/// What rustls has for RSA and ECDSA keys, and then what peers with Mesos's default list need.
const CIPHERS: &str = "ECDHE-RSA-AES128-GCM-SHA256:ECDHE-ECDSA-AES128-GCM-SHA256:AES128-SHA:AES256-SHA";

/// What a failed handshake points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TlsProblem {
    /// Under TLS 1.2, a missing client certificate gives the same alert.
    NoCommonCipher,
    OldProtocol,
    /// Mesos does this both when it has no TLS and when a handshake fails.
    HungUp,
    NotTls,
    UnknownAuthority,
    WrongName,
    BadServerCertificate,
    ClientCertificateRefused,
}

impl TlsProblem {
    pub(crate) fn find(mut error: &(dyn Error + 'static)) -> Option<Self> {
        loop {
            if let Some(error) = error.downcast_ref() {
                return Self::classify(error);
            }
            error = match error.downcast_ref::<io::Error>() {
                Some(error) if error.to_string() == "tls handshake eof" => return Some(Self::HungUp),
                // Its `source` skips the error that it wraps.
                Some(error) => error.get_ref()?,
                None => error.source()?,
            };
        }
    }

    fn classify(error: &rustls::Error) -> Option<Self> {
        use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, PeerIncompatible};
        Some(match error {
            AlertReceived(Alert::HandshakeFailure | Alert::InsufficientSecurity) => Self::NoCommonCipher,
            AlertReceived(Alert::ProtocolVersion) | PeerIncompatible(_) => Self::OldProtocol,
            AlertReceived(
                Alert::CertificateRequired
                | Alert::BadCertificate
                | Alert::UnknownCA
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate
                | Alert::DecryptError,
            ) => Self::ClientCertificateRefused,
            InvalidCertificate(CertificateError::UnknownIssuer) => Self::UnknownAuthority,
            InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            ) => Self::WrongName,
            InvalidCertificate(_) => Self::BadServerCertificate,
            InvalidMessage(_) => Self::NotTls,
            _ => return None,
        })
    }

    pub(crate) fn remedy(self, daemon: Daemon) -> String {
        let ciphers = format!(
            "set LIBPROCESS_SSL_CIPHERS={CIPHERS} for the {daemon} and restart it, since Mesos's default \
             ciphers are all too old"
        );
        let identity = format!("give --{daemon}-cert and --{daemon}-key a certificate that it trusts");
        match self {
            Self::NoCommonCipher => {
                format!("{ciphers}, and if it has LIBPROCESS_SSL_REQUIRE_CLIENT_CERT, {identity}")
            }
            Self::OldProtocol => format!("set LIBPROCESS_SSL_ENABLE_TLS_V1_2=true for the {daemon}"),
            Self::HungUp => {
                format!("write http:// unless the {daemon} has LIBPROCESS_SSL_ENABLED, else {ciphers}")
            }
            Self::NotTls => format!("write http://, or set LIBPROCESS_SSL_ENABLED=true for the {daemon}"),
            Self::UnknownAuthority => format!("give --{daemon}-ca the authority that signed its certificate"),
            Self::WrongName => {
                "use a host name or IP address that is in the certificate's subjectAltName".into()
            }
            Self::BadServerCertificate => format!(
                "give the {daemon} an X.509 v3 certificate that is in date, is not itself a CA's, and is signed \
                 by an authority in --{daemon}-ca"
            ),
            Self::ClientCertificateRefused => format!("the {daemon} checks its clients: {identity}"),
        }
    }
}
