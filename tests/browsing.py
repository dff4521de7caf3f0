"""What the tests of both pages look for in a browser."""

NAMES = {"bar": "<img src=x onerror=alert(1)>", "box": "=1+1", "pillar": 'a, "b" & $c$'}

_BROKEN_WORDS = """() => {
  const broken = [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode;
    if (node.parentElement.closest("code, pre, script")) continue;
    for (const { 0: word, index } of node.data.matchAll(/\\w[\\w.,]{0,28}\\w/g)) {
      const range = new Range();
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
      const lines = new Set([...range.getClientRects()].map((box) => Math.round(box.top)));
      if (lines.size > 1) broken.push(word);
    }
  }
  return broken;
}"""


def assert_fits(page):
    """Nothing makes the page scroll sideways, and no word or number is broken across lines."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.evaluate(_BROKEN_WORDS) == []
