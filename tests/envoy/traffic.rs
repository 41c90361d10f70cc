//! Ways to send requests, and to read what the filter made of them.

use std::ops::RangeInclusive;

use crate::prelude::*;

/// One proxy, or several that take requests in turn.
pub trait Target: Sync {
    fn proxies(&self) -> &[Envoy];

    fn nth(&self, index: usize) -> &Envoy {
        &self.proxies()[index % self.proxies().len()]
    }

    /// Sends the request so many times, one after another, and counts those that pass.
    #[track_caller]
    fn passes(&self, request: &Request, times: usize) -> usize {
        passed(&Vec::from_iter((0..times).map(|index| self.nth(index).send(request))))
    }

    /// Sends the request on so many connections, and leaves the answers unread.
    fn begin(&self, request: &Request, times: usize) -> Vec<Connection> {
        let mut connections = Vec::from_iter((0..times).map(|index| self.nth(index).connect()));
        let bytes = request.to_bytes();
        connections.iter_mut().for_each(|connection| connection.write(&bytes).unwrap());
        connections
    }

    fn at_once(&self, request: &Request, times: usize) -> Vec<Response> {
        finish(self.begin(request, times))
    }

    /// Runs the same work on so many connections side by side.
    fn race(
        &self,
        connections: usize,
        work: impl Fn(usize, Connection) -> Vec<Response> + Sync,
    ) -> Vec<Response> {
        let work = &work;
        thread::scope(|scope| {
            let connections =
                Vec::from_iter((0..connections).map(|index| (index, self.nth(index).connect())));
            let threads = connections
                .into_iter()
                .map(|(index, connection)| scope.spawn(move || work(index, connection)));
            Vec::from_iter(threads).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// A stat of the policy `test`, summed over the proxies.
    fn metric(&self, name: &str) -> u64 {
        self.proxies()
            .iter()
            .map(|envoy| envoy.stat(&format!("wasmcustom.tidegate.policy.test.{name}")))
            .sum()
    }

    /// Stats may lag, so this waits for the value to be reached before it compares.
    #[track_caller]
    fn expect_metric(&self, name: &str, expected: u64) {
        wait_until(&format!("{name} to reach {expected}"), || self.metric(name) >= expected);
        assert_eq!(self.metric(name), expected, "{name}");
    }

    /// For room that comes back a little later: exactly so many more requests pass.
    #[track_caller]
    fn expect_room(&self, request: &Request, room: usize) {
        let mut seen = 0;
        wait_until(&format!("{room} of {request:?} to pass"), || {
            seen += self.passes(request, 3);
            seen >= room
        });
        assert_eq!(seen + self.passes(request, 6), room, "{request:?}");
    }
}

impl Target for Envoy {
    fn proxies(&self) -> &[Envoy] {
        std::slice::from_ref(self)
    }
}

pub fn finish(connections: Vec<Connection>) -> Vec<Response> {
    connections.into_iter().map(|mut connection| connection.read().unwrap()).collect()
}

/// Sends each request when the last has been answered.
pub fn in_turn(
    mut connection: Connection,
    requests: impl Iterator<Item = Request>,
) -> Vec<Response> {
    requests.map(|request| connection.send(&request)).collect()
}

pub fn with_status(responses: &[Response], status: u16) -> usize {
    responses.iter().filter(|response| response.status == status).count()
}

/// Counts the 200s. Everything else must be a 429.
#[track_caller]
pub fn passed(responses: &[Response]) -> usize {
    let odd = responses.iter().find(|response| ![200, 429].contains(&response.status));
    assert!(odd.is_none(), "neither passed nor rejected: {odd:?}");
    with_status(responses, 200)
}

/// `X-RateLimit-Limit` and `-Remaining`.
#[track_caller]
pub fn quota(response: &Response) -> (u64, u64) {
    (response.number("x-ratelimit-limit"), response.number("x-ratelimit-remaining"))
}

#[track_caller]
pub fn assert_rejected(response: &Response, rule: &str, retry_after: RangeInclusive<u64>) {
    assert_eq!(response.status, 429, "{response:?}");
    assert_eq!(response.json()["rule"], rule, "{response:?}");
    assert!(
        retry_after.contains(&response.number("retry-after")),
        "expected a wait in {retry_after:?}: {response:?}"
    );
}

/// What is left of a wait of so many seconds that began during the test.
pub fn nearly(seconds: u64) -> RangeInclusive<u64> {
    seconds - 5 * PATIENCE.as_secs()..=seconds + 1
}

/// The lines of Envoy's log that contain the text.
pub fn logged(envoy: &Envoy, text: &str) -> Vec<String> {
    envoy.log().lines().filter(|line| line.contains(text)).map(String::from).collect()
}
