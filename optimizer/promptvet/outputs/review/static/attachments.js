// Draws a card's images, each a link to itself at a larger size, and the links that save its PDFs.

export function attachmentsView(card) {
  const section = Object.assign(document.createElement("section"), { className: "field attachments" });
  for (const { path, media_type: mediaType, sha256 } of card.attachments) {
    const name = path.split(/[\\/]/).pop();
    const link = Object.assign(document.createElement("a"), { href: `attachment/${sha256}`, target: "_blank" });
    Object.assign(link.style, { display: "inline-block", margin: "0 .75rem .5rem 0", maxWidth: "100%" });
    if (mediaType === "application/pdf") {
      Object.assign(link, { download: name, textContent: name });
    } else {
      const image = Object.assign(document.createElement("img"), { src: link.href, alt: name, title: name });
      Object.assign(image.style, { maxWidth: "100%", maxHeight: "45vh", border: "1px solid #8884" });
      link.append(image);
    }
    section.append(link);
  }
  return card.attachments.length && section;
}
