// The body of a Bokeh hover formatter. Bokeh inserts the result as text, never as markup.
const t = special_vars.x;
const digits = (value) => Number(value.toPrecision(4)).toLocaleString("en", { maximumFractionDigits: 6 });
const rows = [`${digits(t)} s`];
const { t_s, value: values, label, unit } = lines.data;
for (let line = 0; line < label.length; line++) {
  const times = t_s[line];
  let near = 0;
  for (let i = 1; i < times.length; i++) {
    if (Math.abs(times[i] - t) < Math.abs(times[near] - t)) near = i;
  }
  const reading = values[line][near];
  rows.push(`${label[line]}: ${Number.isNaN(reading) ? "no reading" : `${digits(reading)} ${unit[line]}`}`);
}
peaks.data.label.forEach((name, i) => {
  rows.push(`${name}: ${digits(peaks.data.value[i])} ${unit[0]}, by ${digits(peaks.data.t_s[i])} s`);
});
bands.data.name.forEach((name, i) => {
  if (bands.data.start_s[i] <= t && t <= bands.data.end_s[i]) rows.push(`in: ${name}`);
});
return rows.join("\n");
