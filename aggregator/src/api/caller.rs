//! Takes the caller from a request that has passed the access check.

use axum::extract::FromRequestParts;
use axum::http::Extensions;
use axum::http::request::Parts;
use tonic::Status;

use super::reply::HttpError;
use crate::model::Caller;

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, HttpError> {
        Ok(Self::from_extensions(&parts.extensions)?)
    }
}

impl Caller {
    pub(crate) fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        Self::from_extensions(request.extensions())
    }

    fn from_extensions(extensions: &Extensions) -> Result<Self, Status> {
        extensions.get().cloned().ok_or_else(|| Status::internal("this route has no access rule"))
    }
}
