// How the modules that hold state tell those that draw it. The events are:
//
//   records    a chat has changed, in this tab or in another
//   progress   a reply that is being written has more to show
//   settings   the models that are chosen, or the settings for them, have changed
//   outage     a request did not reach the server, or the model
//   server     the server is back, with other models

const bus = new EventTarget();

export function announce(name) {
  bus.dispatchEvent(new Event(name));
}

export function listen(name, listener) {
  bus.addEventListener(name, () => listener());
}

export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
