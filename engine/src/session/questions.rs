//! Questions about keys, and their answers.
//!
//! Each question has a number, which its answer repeats. So the asker may give up on a question,
//! and a late answer is not mistaken for that of the next one.

use crate::wire::Frame;

/// What one end can ask the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Query {
    /// Asks for the key that is published under this name.
    LookUp(String),
    /// Asks whether the key with this grant stands, and to be told when it is revoked.
    Check(u64),
}

/// The packed key for a look-up, and no bytes for a check. It is `None` if there is no such key.
pub type Answer = Option<Vec<u8>>;

/// The number of a question.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuestionId(pub(super) u64);

/// All rechecks have this number, and are told apart by their order. Other questions count from 1.
pub(super) const RECHECK: QuestionId = QuestionId(0);

/// This end's latest question.
#[derive(Default)]
pub(super) struct Questions {
    latest: QuestionId,
    answer: Option<Answer>,
}

impl Query {
    pub(super) fn into_frame(self, QuestionId(question): QuestionId) -> Frame {
        match self {
            Self::LookUp(name) => Frame::Lookup { question, name },
            Self::Check(grant) => Frame::Check { question, grant },
        }
    }
}

impl Questions {
    /// Numbers a new question, and abandons the one before it.
    pub fn begin(&mut self) -> QuestionId {
        self.latest.0 += 1;
        self.answer = None;
        self.latest
    }

    /// Keeps the answer if it is to the latest question, and tells whether it was.
    pub fn on_answer(&mut self, question: QuestionId, answer: Answer) -> bool {
        let is_awaited = question == self.latest;
        if is_awaited {
            self.answer = Some(answer);
        }
        is_awaited
    }

    pub fn take_answer(&mut self, question: QuestionId) -> Option<Answer> {
        self.answer.take_if(|_| question == self.latest)
    }
}
