// Asks the worker for what the views show.

// The worker may wait for NATS three times over, two seconds each.
const timeout = 10_000;

const answers = new Map(); // by URL
let onAnswer;

export async function fetchJSON(url) {
  const answer = await fetch(url, { signal: AbortSignal.timeout(timeout) }).catch(() => {
    throw new Error("the worker does not answer");
  });
  if (!answer.ok) throw new Error((await answer.text()).trim() || answer.statusText);
  return answer.json();
}

// load returns the latest answer from api/NAME as { data } or { error }, and {} until there is one. It
// asks again once the answer is older than maxAge milliseconds, or than a few seconds for an error.
export function load(name, query, maxAge) {
  const url = `api/${name}?${new URLSearchParams(query)}`;
  if (!answers.has(url)) answers.set(url, { result: {}, expires: 0 });
  const entry = answers.get(url);
  if (entry.expires <= performance.now()) {
    entry.expires = Infinity;
    const settle = (result, age) => {
      Object.assign(entry, { result, expires: performance.now() + age });
      onAnswer();
    };
    fetchJSON(url).then(
      (data) => settle({ data }, maxAge),
      (error) => settle({ error: error.message }, 3_000),
    );
  }
  return entry.result;
}

export const forgetAnswers = () => answers.clear();

export function whenAnswered(callback) {
  onAnswer = callback;
}
