function digits(value) {
  return Number(value.toPrecision(4)).toLocaleString("en", { maximumFractionDigits: 6 });
}

/** The tooltip of a timeline at time `t`. Bokeh inserts it as text, never as markup. */
export function tooltip(t, lines, peaks, bands) {
  const rows = [`${digits(t)} s`];
  const { t_s, value, label, unit, thinned } = lines.data;
  t_s.forEach((times, line) => {
    let near = 0;
    for (let i = 1; i < times.length; i++) {
      if (Math.abs(times[i] - t) < Math.abs(times[near] - t)) near = i;
    }
    const reading = value[line][near];
    const shown = Number.isNaN(reading) ? "no reading" : `${digits(reading)} ${unit[line]}`;
    const when = thinned?.[line] ? ` at ${digits(times[near])} s, the nearest sample kept` : "";
    rows.push(`${label[line]}: ${shown}${when}`);
  });
  peaks.data.label.forEach((name, i) => {
    const { value, t_s } = peaks.data;
    rows.push(`${name}: ${digits(value[i])} ${unit[0]}, by ${digits(t_s[i])} s`);
  });
  bands.data.name.forEach((name, i) => {
    if (bands.data.start_s[i] <= t && t <= bands.data.end_s[i]) rows.push(`in: ${name}`);
  });
  return rows.join("\n");
}
