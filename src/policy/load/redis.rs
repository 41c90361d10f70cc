//! `redis` as a policy writes it.

use super::grammar;
use super::grammar::RedisFields;
use super::node::Node;
use crate::policy::{OnError, Redis};
use crate::time::{Millis, SECOND};

pub fn redis(node: &Node) -> Option<Redis> {
    let before = node.problem_count();
    let RedisFields {
        cluster,
        username,
        password_env,
        database,
        timeout,
        max_calls,
        on_error,
        overdraft,
    } = RedisFields::read(node);
    if let Some(username) =
        username.filter(|_| password_env.is_none() && node.problem_count() == before)
    {
        username
            .report("needs a password; add `password_env`, the name of the variable that holds it");
    }
    let wait = timeout.map_or(Some(Millis(100)), |node| node.duration(Millis(10), SECOND * 60));
    let calls = max_calls.map_or(Some(200), |node| node.integer(1, 100_000));
    if let Some((wait, calls)) = wait.zip(calls).filter(|&(wait, calls)| wait * calls < SECOND * 2)
    {
        timeout.or(max_calls).unwrap_or(*node).report(&format!(
            "at {calls} calls a second a request can wait {}ms for the next, which is more than half the timeout of {}ms; raise `timeout` or `max_calls`",
            SECOND.0.div_ceil(calls), wait.0
        ));
    }
    let username = username.and_then(|node| node.name());
    let password_env = password_env.and_then(|node| variable_name(&node));
    let database = database.and_then(|node| node.integer(0, i32::MAX as u64)).unwrap_or(0) as u32;
    let on_error =
        on_error.and_then(|node| node.choice(&grammar::ON_ERROR)).unwrap_or(OnError::Local);
    let overdraft = overdraft.and_then(|node| node.integer(0, 1_000_000)).unwrap_or(0);
    let cluster = cluster?.name()?;
    Some(Redis {
        cluster,
        username,
        password_env,
        database,
        timeout: wait?,
        max_calls: calls?,
        on_error,
        overdraft,
    })
}

/// The message leaves the text out, in case it is the password itself.
fn variable_name(node: &Node) -> Option<String> {
    let name = node.text()?;
    if name.is_empty() || !name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-.".contains(&it))
    {
        return node.refuse(
            "expected the name of an environment variable, such as \"REDIS_PASSWORD\", with no `$`",
        );
    }
    Some(name.into())
}
