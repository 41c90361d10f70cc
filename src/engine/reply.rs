//! What the client and the access log are told about a decision.

use super::{Engine, RequestId};
use crate::host::Host;
use crate::limiter::{Outcome, Transaction};
use crate::request::Request;
use crate::response::{Headers, Protocol, Rejection};

/// The names of the rules that affected an allowed request.
#[derive(Default)]
pub struct AccessLogFields<'a> {
    /// A shadow rule that had no room.
    pub would_reject: Option<&'a str>,
    pub delayed: Option<&'a str>,
}

impl<H: Host> Engine<H> {
    /// Call it when [`Self::handle_response`] has returned true.
    pub fn write_quota_headers(&self, id: RequestId, headers: &mut impl Headers) {
        let all_legs = self.merge_legs(id);
        let transaction = all_legs.as_ref().unwrap_or(&self.requests[id].decision.enforced);
        self.responder.quota_headers(transaction, || self.now(), headers);
    }

    /// Writes the headers of a rejected request's reply, and returns the rest of the reply.
    pub fn write_rejection(
        &mut self,
        id: RequestId,
        request: &impl Request,
        headers: &mut impl Headers,
    ) -> &Rejection {
        let all_legs = self.merge_legs(id);
        let transaction = all_legs.as_ref().unwrap_or(&self.requests[id].decision.enforced);
        let (protocol, reply) = (Protocol::of(request), &mut self.rejection);
        self.responder.reject(
            protocol,
            transaction,
            self.event_time,
            &mut self.rng,
            headers,
            reply,
        );
        reply
    }

    pub fn access_log_fields(&self, id: RequestId) -> AccessLogFields<'_> {
        let request = &self.requests[id];
        if request.earlier_leg.is_none()
            && request.decision.shadows.is_empty()
            && request.delayed_by.is_none()
        {
            return AccessLogFields::default();
        }
        self.find_access_log_fields(id)
    }

    #[inline(never)]
    fn find_access_log_fields(&self, id: RequestId) -> AccessLogFields<'_> {
        let name = |rule: usize| self.policy.rules[rule].name.as_str();
        let shadows = self.legs(id).flat_map(|leg| &leg.decision.shadows);
        let rejected = shadows.filter(|transaction| transaction.outcome == Outcome::Rejected);
        AccessLogFields {
            would_reject: rejected.filter_map(Transaction::rejecting_rule).min().map(name),
            delayed: self.legs(id).find_map(|leg| leg.delayed_by).map(name),
        }
    }
}
