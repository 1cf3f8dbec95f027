const axis = {
  automargin: true,
  gridcolor: "#eceff3",
  zerolinecolor: "#d9dee5",
  exponentformat: "e",
  ticklabelstandoff: 4,
  title: { standoff: 6, font: { size: 12 } },
};
const template = {
  layout: {
    font: { family: "system-ui, sans-serif", size: 11, color: "#5b6572" },
    margin: { l: 8, r: 12, t: 8, b: 8 },
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { namelength: -1 },
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, exponentformat: "B", hoverformat: ",.12~r" },
    yaxis: { ...axis, minexponent: 4 },
  },
};

async function draw() {
  for (const chart of document.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    await Plotly.newPlot(chart, data, { ...layout, template }, { displayModeBar: false, responsive: true });
    // The page can be read and scrolled while many charts are still to come.
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.classList.add("drawn");
}

draw();
