// A page's whole state is in the address, so that it can be bookmarked and sent on.

import { query } from "./api.js";

export function href(page, parameters = {}) {
  const text = query(parameters).toString();
  return `#/${page}${text && "?"}${text}`;
}

export function currentAddress() {
  const [page, text] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  return { page, parameters: Object.fromEntries(new URLSearchParams(text)) };
}

/** Notes a change that the page has made to itself, without loading it again. */
export function noteInAddress(changes) {
  const { page, parameters } = currentAddress();
  history.replaceState(null, "", href(page, { ...parameters, ...changes }));
}
