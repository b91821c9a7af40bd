// A chat as lists of messages: for a model to go on from, and for a file.

import { settingsFor } from "./settings.js";
import { committedText } from "./tokens.js";

// Of JSON, to keep a request within the server's limits. The server then drops what does not fit the model's context.
const MAX_CHARS = 250_000;

// What to ask of this model for its reply to the question, as a job of writing.js without its slot.
export function replyJob(chat, question, model) {
  const settings = settingsFor(model);
  if (!model.chat) {
    return { request: { ...settings, prompt: question.text }, fields: { lead: question.text } };
  }
  const questions = chat.questions;
  const earlier = exchanges(chat, questions.slice(0, questions.indexOf(question)), model.name);
  const kept = newestThatFit(earlier).flatMap(asMessages);
  const messages = [...systemMessages(chat), ...kept, { role: "user", content: question.text }];
  return { request: { ...settings, messages }, fields: { dropped: 2 * earlier.length - kept.length } };
}

function newestThatFit(exchanges) {
  let chars = 0;
  for (let index = exchanges.length - 1; index >= 0; index -= 1) {
    chars += JSON.stringify(asMessages(exchanges[index])).length;
    if (chars > MAX_CHARS) return exchanges.slice(index + 1);
  }
  return exchanges;
}

// JSON Lines that `chat_sft --data` reads: the branch that is shown, with a line for each side of a chat side by side.
// A side with no reply to learn from, which `chat_sft` would not take, has no line.
export function trainingLines(chat) {
  const questions = chat.questions;
  const replies = questions.flatMap((question) => chat.replySlots(question)).map((slot) => slot.current);
  const lines = new Set(); // two models that took turns have the same line
  for (const model of new Set(replies.map((reply) => reply.model))) {
    const answered = exchanges(chat, questions, model);
    if (!answered.some(isWholeAnswer)) continue;
    const messages = systemMessages(chat);
    for (const exchange of answered) {
      const [question, answer] = asMessages(exchange);
      messages.push(question, isWholeAnswer(exchange) ? answer : { ...answer, weight: 0 }); // which is not learned
    }
    lines.add(`${JSON.stringify({ title: chat.info.title, messages })}\n`);
  }
  return [...lines];
}

function isWholeAnswer({ reply }) {
  return reply.ended && !reply.lead;
}

// A model goes on from its own earlier replies, where it has any. A question that got no answer is left out.
function exchanges(chat, questions, modelName) {
  const all = questions.map((question) => {
    const replies = chat.replySlots(question).map((slot) => slot.current);
    const reply = replies.find((each) => each.model === modelName) ?? replies[0];
    return { question, reply, answer: committedText(reply.frames) };
  });
  return all.filter((exchange) => exchange.answer);
}

function asMessages({ question, answer }) {
  return [
    { role: "user", content: question.text },
    { role: "assistant", content: answer },
  ];
}

function systemMessages(chat) {
  return chat.info.system ? [{ role: "system", content: chat.info.system }] : [];
}
