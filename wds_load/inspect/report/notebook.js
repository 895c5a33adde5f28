drawKeys();
byId("gallery").append(...data.gallery.map(drawSample));
// Where the notebook lets the frame reach its element, the frame shrinks to fit its cards.
new ResizeObserver(() => {
  if (window.frameElement) frameElement.style.height = `${Math.min(720, document.body.offsetHeight + 1)}px`;
}).observe(document.body);
