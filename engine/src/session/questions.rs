//! Questions about keys, and their answers.
//!
//! Each question has a number, which its answer repeats. So the asker may give up on a question,
//! and a late answer is not mistaken for that of another.

use crate::wire::Frame;

/// The most questions that are unanswered, or whose answers have yet to be taken. It bounds what a
/// peer can make this end hold, and what builds up for a peer that is stopped.
pub(super) const MAX_QUESTIONS: usize = 16;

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

/// This end's open questions.
#[derive(Default)]
pub(super) struct Questions {
    latest: QuestionId,
    open: Vec<(QuestionId, State)>,
}

enum State {
    Awaited,
    Answered(Answer),
    /// It keeps its place until its answer comes.
    Abandoned,
}

impl Query {
    pub(super) fn to_frame(&self, QuestionId(question): QuestionId) -> Frame {
        match *self {
            Self::LookUp(ref name) => Frame::Lookup { question, name: name.clone() },
            Self::Check(grant) => Frame::Check { question, grant },
        }
    }
}

impl Questions {
    /// Numbers a new question, if there is a place for it.
    pub fn begin(&mut self) -> Option<QuestionId> {
        (self.open.len() < MAX_QUESTIONS).then(|| {
            self.latest.0 += 1;
            self.open.push((self.latest, State::Awaited));
            self.latest
        })
    }

    /// Tells whether the question was unanswered. Any other answer is ignored.
    pub fn on_answer(&mut self, question: QuestionId, answer: Answer) -> bool {
        match self.state(question) {
            Some(state @ State::Awaited) => *state = State::Answered(answer),
            Some(State::Abandoned) => self.close(question),
            Some(State::Answered(_)) | None => return false,
        }
        true
    }

    pub fn take_answer(&mut self, question: QuestionId) -> Option<Answer> {
        let State::Answered(answer) = self.state(question)? else { return None };
        let answer = answer.take();
        self.close(question);
        Some(answer)
    }

    pub fn abandon(&mut self, question: QuestionId) {
        self.take_answer(question);
        if let Some(state) = self.state(question) {
            *state = State::Abandoned;
        }
    }

    fn state(&mut self, question: QuestionId) -> Option<&mut State> {
        self.open.iter_mut().find(|(id, _)| *id == question).map(|(_, state)| state)
    }

    fn close(&mut self, question: QuestionId) {
        self.open.retain(|(id, _)| *id != question);
        if self.open.is_empty() {
            // An idle peer holds no memory.
            self.open = Vec::new();
        }
    }

    #[cfg(test)]
    pub fn heap_size(&self) -> usize {
        let answers = self.open.iter().map(|(_, state)| match state {
            State::Answered(Some(answer)) => answer.capacity(),
            _ => 0,
        });
        self.open.capacity() * size_of::<(QuestionId, State)>() + answers.sum::<usize>()
    }
}
