// Lays out the blocks of blocks.py. Their text arrives as strings, which Typst never evaluates.
#let report = json("report.json")
#let accent = rgb("#0b4f7c")
#let tint = rgb("#eef4f8")
#let quiet = luma(85)
// 1 for a report. A request is set smaller, to keep within its two pages.
#let zoom = report.zoom
#let body-size = 10.5pt * zoom
#let small = 9pt * calc.min(1, zoom + 0.04)

#set document(title: report.title, date: none)
#set text(font: ("Libertinus Serif", "DejaVu Sans"), size: body-size, lang: "en", hyphenate: false)
#set par(leading: 0.58em, spacing: 0.95em)
#set list(indent: 0.2em, spacing: 0.62em)
#set heading(numbering: "1.1 ")
#set page(
  paper: report.paper,
  margin: (x: 20mm, top: 20mm * zoom, bottom: 22mm * zoom),
  footer: context {
    set text(size: 8.5pt, fill: quiet)
    grid(columns: (1fr, auto), report.footer, counter(page).display("1 of 1", both: true))
  },
)
#show heading: set text(fill: accent)
#show heading.where(level: 1): set block(above: 1.5em, below: 0.8em)
#show heading.where(level: 1): set text(size: 13.5pt * zoom)
#show heading.where(level: 2): set block(above: 1.3em, below: 0.7em)
#show heading.where(level: 2): set text(size: 11pt)
#show figure: set block(above: 1.3em, below: 1.3em)
#show figure.where(kind: table): set figure.caption(position: top)
#show figure.caption: it => block(width: 100%, sticky: it.kind == table, {
  set align(left)
  set text(size: small)
  strong[#it.supplement #context it.counter.display(it.numbering). ]
  it.body
})

// A run's id stays whole; a path or a checksum, which has no space, may break anywhere.
#show regex("\b(weak|strong)-g\d+-c\d+-r\d+"): box
#show regex("\S{36,}"): it => it.text.clusters().map(box).join()

// Commands and keys stand between backticks in our sentences.
#let prose(words) = {
  let parts = words.split("`")
  if calc.even(parts.len()) { return words }
  parts.enumerate().map(((n, part)) => if calc.odd(n) { raw(part) } else { part }).join()
}

#let cells(it) = {
  let columns = it.headings.len()
  let rows = ()
  for group in it.groups {
    if group.title != "" {
      let title = table.cell(colspan: columns, align: left, fill: tint, emph(group.title))
      rows.push(table.header(level: 2, title))
    }
    for (row, is-strong) in group.rows.zip(group.strong) {
      rows += if is-strong { row.map(strong) } else { row }
    }
  }
  rows
}

// The width of each column, and the size of type at which they all fit on the page.
#let fitted(it, room) = {
  let rows = it.groups.map(group => group.rows).join()
  let needed(headings) = headings.enumerate().map(((column, words)) => {
    let longest = rows.map(row => row.at(column)).sorted(key: cell => -cell.len())
    let samples = longest.slice(0, calc.min(3, longest.len())) + words
    calc.max(..samples.map(sample => measure(text(size: small, strong(sample))).width)) + 9pt
  })
  let widths = needed(it.headings.map(heading => (heading,)))
  if widths.sum() > room and not it.wrap {
    widths = needed(it.headings.map(heading => heading.split(" ")))
  }
  let spare = room - widths.sum()
  let prose = range(widths.len()).filter(column => it.wrap and it.left.at(column))
  if spare >= 0pt {
    let growing = if it.wrap { prose } else { range(widths.len()) }
    for column in growing { widths.at(column) += spare / growing.len() }
  } else if it.wrap {
    let wide = prose.filter(column => widths.at(column) > room / widths.len() / 2)
    let shared = wide.map(column => widths.at(column)).sum() + spare
    let weights = wide.map(column => calc.sqrt(calc.min(widths.at(column), 2 * room).pt()))
    for (column, weight) in wide.zip(weights) { widths.at(column) = shared * weight / weights.sum() }
  } else {
    let scale = room / widths.sum()
    return (widths.map(width => width * scale), small * scale, false)
  }
  (widths, small, not it.wrap and spare > 12pt * widths.len())
}

#let ruled(it) = layout(page => {
  let (widths, size, is-roomy) = fitted(it, page.width)
  set text(size: size, number-width: "tabular")
  set par(leading: 0.45em)
  table(
    columns: widths,
    stroke: none,
    inset: (x, y) => (
      left: if x > 0 and it.left.at(x) and is-roomy { 14pt } else { size / 2 - 1pt },
      right: size / 2 - 1pt,
      y: 3.1pt * zoom * zoom,
    ),
    align: (x, y) => (if it.left.at(x) { left } else { right }) + (if y == 0 { bottom } else { top }),
    table.header(
      table.hline(stroke: 0.7pt),
      ..it.headings.map(strong),
      table.hline(stroke: 0.4pt),
    ),
    ..cells(it),
    table.hline(stroke: 0.7pt),
  )
})

#let blocks = (
  heading: it => heading(level: it.level, it.text),
  // Text introduces what follows it, and so stays on the same page.
  text: it => block(sticky: true, par(prose(it.text))),
  label: it => block(sticky: true, above: 1.2em, below: 0.7em, strong(it.text)),
  bullets: it => {
    set text(size: if it.small { small } else { body-size })
    list(..it.items.map(prose))
  },
  answers: it => grid(
    columns: (17%, 1fr),
    column-gutter: 8pt,
    row-gutter: 9pt,
    ..it.rows.map(((question, answer)) => (text(fill: accent, strong(question)), prose(answer))).flatten(),
  ),
  quote: it => block(
    width: 100%,
    inset: (left: 10pt, y: 4pt),
    stroke: (left: 2pt + accent),
    {
      par(prose(it.text))
      if it.strong != "" { par(strong(it.strong)) }
    },
  ),
  alert: it => block(
    width: 100%,
    fill: rgb("#fdf3e7"),
    inset: 7pt,
    stroke: (left: 2pt + rgb("#d55e00")),
    prose(it.text),
  ),
  tiles: it => grid(
    columns: it.tiles.map(_ => 1fr),
    column-gutter: 6pt,
    fill: tint,
    inset: 8pt,
    ..it.tiles.map(((label, value, note)) => stack(
      spacing: 6pt,
      text(size: 9pt, fill: quiet, label),
      text(size: 16pt, weight: "bold", fill: accent, value),
      text(size: 9pt, fill: quiet, note),
    )),
  ),
  facts: it => {
    set text(size: small)
    set par(leading: 0.45em)
    grid(
      columns: (19%, 1fr),
      column-gutter: 8pt,
      row-gutter: 5.5pt,
      ..it.rows.map(((key, value)) => (text(fill: quiet, key), prose(value))).flatten(),
    )
  },
  figure: it => figure(image(it.file, width: 100%), caption: it.caption, kind: image),
  table: it => {
    show figure: set block(breakable: it.groups.map(group => group.rows.len() + 1).sum() > 16)
    figure(ruled(it), caption: it.caption, kind: table)
  },
)

#block(below: 0.9em, text(size: 20pt * zoom, weight: "bold", fill: accent, report.title))
#block(below: 0.8em, text(fill: quiet, report.subtitle))
#line(length: 100%, stroke: 0.7pt + accent)

#for it in report.blocks {
  blocks.at(it.kind)(it)
}
#context [#metadata(counter(page).final().first()) <pages>]
