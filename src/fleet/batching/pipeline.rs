//! The commands that a call sends to Redis.

use super::resp;
use crate::digest::Digest;
use crate::fleet::wire::{Encoded, SCRIPT};
use crate::policy::Redis;

pub struct Pipeline {
    auth: Vec<u8>,
    database: String,
    script_hash: String,
}

impl Pipeline {
    pub fn new(redis: &Redis, password: Option<&str>) -> Self {
        let mut auth = Vec::new();
        match (&redis.username, password) {
            (Some(username), Some(password)) => {
                resp::push_command(&mut auth, &["AUTH", username, password])
            }
            (None, Some(password)) => resp::push_command(&mut auth, &["AUTH", password]),
            (_, None) => {}
        }
        let script_hash = sha1_smol::Sha1::from(&*SCRIPT).digest().to_string();
        Self { auth, database: redis.database.to_string(), script_hash }
    }

    pub fn has_auth(&self) -> bool {
        !self.auth.is_empty()
    }

    /// Equal for an old and a new policy only if they would make the same calls.
    pub fn id(&self, policy: Digest, redis: &Redis) -> Digest {
        let variable = redis.password_env.as_deref().unwrap_or_default();
        let parts =
            [&redis.cluster, &self.database, &self.script_hash, variable].map(str::as_bytes);
        parts
            .iter()
            .fold(policy.child().field(0xff, &self.auth), |id, part| id.field(0xff, part))
            .finish()
    }

    /// Sends the script's text unless Redis is known to have it.
    pub fn write(&self, messages: &[&Encoded], has_script: bool) -> Vec<u8> {
        let key_count: usize = messages.iter().map(|message| message.key_count).sum();
        let (command, script) =
            if has_script { ("EVALSHA", &*self.script_hash) } else { ("EVAL", &**SCRIPT) };
        let mut out = Vec::with_capacity(256 + key_count * 96);
        out.extend_from_slice(&self.auth);
        resp::push_array_head(&mut out, 4 + key_count + messages.len());
        for part in [command, script, itoa::Buffer::new().format(key_count)] {
            resp::push_bulk(&mut out, part.as_bytes());
        }
        messages.iter().for_each(|message| out.extend_from_slice(&message.keys));
        // The script selects the database, so that it cannot run in the wrong one if that fails.
        resp::push_bulk(&mut out, self.database.as_bytes());
        messages.iter().for_each(|message| resp::push_bulk(&mut out, &message.numbers));
        // Envoy hands over the reply only when Redis closes the connection.
        resp::push_command(&mut out, &["QUIT"]);
        out
    }
}
