// Finding and making elements. Text enters the page only as text nodes, never as markup.

export const $ = (id) => document.getElementById(id);
export const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);
