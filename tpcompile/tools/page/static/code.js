// Shows a listing of Python or C++, with line numbers and a little colour.

const KEYWORDS =
  "and as assert auto class const def elif else extern False for from if import in is lambda None not or raise return True void while with yield";
const TOKEN = new RegExp(
  `(?<comment>(?:^|\\s)#\\s.*)|(?<string>"[^"]*"|'[^']*')|(?<number>\\b\\d[\\w.]*)|(?<keyword>@[\\w.]+|\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b)`,
  "g",
);

function coloured(line) {
  const parts = [];
  let done = 0;
  for (const match of line.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    parts.push(line.slice(done, match.index), styled(kind, match[0]));
    done = match.index + match[0].length;
  }
  return [...parts, line.slice(done), "\n"];
}

function drawListing({ first, text }, marked) {
  const lines = text.trimEnd().split("\n");
  const indent = Math.min(...lines.filter((line) => line.trim()).map((line) => line.search(/\S/)));
  const row = (line, i) => {
    const kind = classes("line", first + i === marked && "marked");
    return html("span", { class: kind, "data-line": first + i }, coloured(line.slice(indent)));
  };
  return html("pre", { class: "listing" }, html("code", {}, lines.map(row)));
}

function foldedListings(listings) {
  return listings.map((listing, i) =>
    html("details", { open: i === 0 }, html("summary", {}, listing.title), drawListing(listing)),
  );
}
