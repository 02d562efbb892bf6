// How near each case is to its device's measured limits.

function byImplementation(cases, x, y, describe) {
  return distinct(cases.map((each) => each.implementation)).map((name) => {
    const own = cases.filter((each) => each.implementation === name);
    return {
      x: own.map(x),
      y: own.map(y),
      customdata: own.map((each) => each.id),
      text: own.map((each) => `${plain(name)} at ${plain(each.shape)}: ${describe(each)}`),
      name: plain(name),
      mode: "lines+markers",
      marker: markerOf(name),
      line: { color: colourOf(name), width: 1 },
      hoverinfo: "text",
    };
  });
}

const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
const limitLine = (x, y) => ({
  x,
  y,
  name: "limit",
  mode: x.length > 1 ? "lines" : "markers",
  marker: { symbol: "line-ew-open", size: 60, color: css("--muted") },
  line: { color: css("--muted"), dash: "dash" },
  hoverinfo: "skip",
});

// With no operations to count, the roof is the bandwidth alone, which falls as caches overflow.
function drawRoofline(element, all) {
  const cases = all.filter((each) => each.efficiency);
  const isCounted = cases.length > 0 && cases.every((each) => each.flops && each.throughput && each.traffic);
  const x = (each) => (isCounted ? each.flops / each.traffic : each.traffic);
  const y = (each) => (isCounted ? each.flops : each.traffic) / each.total;
  const rate = (value) => (isCounted ? `${count(value)}FLOP/s` : `${bytes(value)}/s`);
  let roof = new Map(cases.toSorted((a, b) => x(a) - x(b)).map((each) => [x(each), each.bandwidth]));
  if (isCounted) {
    const { bandwidth, throughput } = cases.at(-1);
    const ridge = throughput / bandwidth;
    const ends = [Math.min(ridge, ...roof.keys()) / 2, ridge, 2 * Math.max(ridge, ...roof.keys())];
    roof = new Map(ends.map((at) => [at, Math.min(at * bandwidth, throughput)]));
  }
  const title = { text: isCounted ? "operations for each byte" : "least traffic", standoff: 4 };
  const describe = (each) => `${rate(y(each))}, ${percent(each.efficiency)} of the limit`;
  draw(element, [...byImplementation(cases, x, y, describe), limitLine([...roof.keys()], [...roof.values()])], {
    showlegend: true,
    xaxis: logAxis([...roof.keys()], isCounted ? count : bytes, { title }),
    yaxis: logAxis([...cases.map(y), ...roof.values()], rate),
  });
}

function drawEfficiency(element, all) {
  const [scale, cases] = withScale(all.filter((each) => each.efficiency));
  const share = (each) => each.efficiency;
  draw(element, byImplementation(cases, (each) => each.size, share, (each) => percent(share(each))), {
    showlegend: true,
    xaxis: logAxis(cases.map((each) => each.size), count, { title: { text: scale, standoff: 4 } }),
    yaxis: axis({ range: [0, 1.05 * Math.max(1, ...cases.map(share))], tickformat: ".0%" }),
  });
}
