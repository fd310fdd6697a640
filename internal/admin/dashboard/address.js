// Each view has an address, such as #/route/sms or #/key/sms/acme. The "/" at its start keeps a route's
// name from being taken for the ID of an element, to which the browser would scroll.

export const addressOf = (...parts) => `#/${parts.map((part) => encodeURIComponent(part)).join("/")}`;

// currentAddress returns the name of the view and then its arguments, or nothing if they cannot be read.
export function currentAddress() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}
