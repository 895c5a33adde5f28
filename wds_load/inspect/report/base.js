"use strict";
// Users' text reaches the page only as text nodes and attribute values, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children);
  return element;
}

function titled(element, title) {
  element.title = title;
  return element;
}

// Pieces are [class, amount].
function bar(pieces) {
  const element = make("div", "bar");
  for (const [classes, amount] of pieces.filter((piece) => piece[1] > 0)) {
    element.appendChild(make("i", classes)).style.flexGrow = amount;
  }
  return element;
}
