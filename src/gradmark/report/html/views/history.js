// Every implementation of one op at one setting, over time.

function pointsOf(track) {
  let night = 0;
  return track.logs.map((log, index) => {
    night += track.gaps[index];
    return { run: data.runs[night], value: log === null ? null : Math.exp(log / 1000) };
  });
}

function drawHistory(element, tracks) {
  const series = tracks.map(pointsOf);
  const traces = tracks.flatMap((track, index) => {
    const name = track.implementation;
    const trace = (points, note, extra) => ({
      x: points.map(({ run }) => run.started),
      y: points.map(({ value }) => value),
      text: points.map(({ run, value }) =>
        [`${name}: ${seconds(value)} ${note}`, `${run.started}, commit ${run.commit}`, ...run.changes]
          .map(plain)
          .join("<br>"),
      ),
      hoverinfo: "text",
      mode: "markers",
      legendgroup: name,
      showlegend: false,
      ...extra,
    });
    const points = series[index];
    // An alert for a case that failed has no time of its own, so it sits at the last one known.
    const placed = (at) => ({
      run: points[at].run,
      value: points.slice(0, at + 1).findLast(({ value }) => value !== null)?.value ?? null,
    });
    return [
      trace(points, "", {
        name: plain(name),
        showlegend: true,
        mode: "lines+markers",
        marker: { ...markerOf(name, 7), maxdisplayed: 40 },
        line: { color: colourOf(name), width: 1.5 },
      }),
      trace(track.steps.map(placed), "(new level)", {
        name: "steps",
        marker: { symbol: "circle-open", size: 20, color: colourOf(name), line: { width: 2 } },
      }),
      trace(track.alerts.map(placed), `(alert ${track.id})`, {
        name: "alerts",
        marker: { symbol: "star", size: 14, color: css("--bad") },
      }),
    ];
  });
  const changed = distinct(series.flat().map(({ run }) => run)).filter((run) => run.changes.length);
  draw(element, traces, {
    showlegend: true,
    xaxis: axis({ type: "date", showgrid: false }),
    yaxis: logAxis(series.flat().map(({ value }) => value), seconds),
    shapes: changed.map((run) => verticalLine(run.started)),
    annotations: changed.slice(-4).map((run, index) => ({
      x: run.started,
      y: 0.06 * index,
      yref: "paper",
      xanchor: "right",
      yanchor: "bottom",
      showarrow: false,
      text: plain(run.changes[0].slice(0, 40)),
    })),
  });
}

if (data.tracks.length) {
  const section = document.getElementById("history");
  const paint = () => drawHistory(section.querySelector(".chart"), selectors.chosen);
  const keys = ["machine", "op", "setting"];
  const selectors = new Selectors(section.querySelector(".selectors"), data.tracks, keys, paint);
  const eventful = (key) => data.tracks.find((track) => track[key].length);
  selectors.narrow(eventful("alerts") ?? eventful("steps"));
  paintWhenSeen(section, paint);

  const followLink = () => {
    const track = data.tracks.findLast(({ id }) => location.hash === `#history-${id}`);
    if (!track) return;
    selectors.narrow(track);
    paint();
    section.scrollIntoView();
  };
  addEventListener("hashchange", followLink);
  followLink();
}
