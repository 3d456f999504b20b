// Both layers' forward passes as a program for refnn. It needs nothing but Node.js:
//
//     refnn check --program "node docs/examples/backend.js"
//
// It computes in doubles and rounds the result. docs/case-files.md has the format and protocol.
const fs = require("fs");
const readline = require("readline");

const TYPES = { F64: Float64Array, F32: Float32Array, BOOL: Uint8Array };
const range = (n) => Array.from({ length: n }, (_, i) => i);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const dot = (a, b) => a.reduce((total, value, i) => total + value * b[i], 0);
const add = (a, b) => a.map((value, i) => value + b[i]);

function readCase(path) {
  const file = fs.readFileSync(path);
  const start = 8 + Number(file.readBigUInt64LE(0));
  const { __metadata__: metadata, ...entries } = JSON.parse(file.subarray(8, start));
  const arrays = {};
  for (const [name, { dtype, shape, data_offsets }] of Object.entries(entries)) {
    const bytes = Uint8Array.from(file.subarray(start + data_offsets[0], start + data_offsets[1]));
    arrays[name] = { dtype, shape, values: Array.from(new TYPES[dtype](bytes.buffer)) };
  }
  return { config: JSON.parse(metadata.config), arrays };
}

function writeResult(path, dtype, shape, rows) {
  const data = Buffer.from(TYPES[dtype].from(rows.flat()).buffer);
  const header = Buffer.from(JSON.stringify({ y: { dtype, shape, data_offsets: [0, data.length] } }));
  const size = Buffer.alloc(8);
  size.writeBigUInt64LE(BigInt(header.length));
  fs.writeFileSync(path, Buffer.concat([size, header, data]));
}

function rowsOf({ shape, values }) {
  const width = shape.at(-1);
  return range(values.length / width).map((row) => values.slice(row * width, (row + 1) * width));
}

// The normal distribution function, by a series whose terms share a sign.
function normalCdf(x) {
  if (Math.abs(x) > 9) return x > 0 ? 1 : 0;
  let total = x;
  for (let n = 3, term = x; total + (term *= (x * x) / n) !== total && n < 999; n += 2) total += term;
  return 0.5 + (total * Math.exp((-x * x) / 2)) / Math.sqrt(2 * Math.PI);
}

function encoder({ config, arrays }) {
  const [, length, width] = arrays.x.shape;
  const size = width / config.nhead;
  const parameter = (name, i, absent) => arrays[`params.${name}`]?.values[i] ?? absent;
  const linear = (rows, prefix) => {
    const weight = rowsOf(arrays[`params.${prefix}weight`]);
    return rows.map((row) => weight.map((w, i) => dot(row, w) + parameter(`${prefix}bias`, i, 0)));
  };
  const norm = (rows, name) =>
    rows.map((row) => {
      const mean = sum(row) / width;
      const centered = row.map((value) => value - mean);
      const std = Math.sqrt(dot(centered, centered) / width + config.layer_norm_eps);
      return centered.map(
        (c, i) => (c / std) * parameter(`${name}.weight`, i, 1) + parameter(`${name}.bias`, i, 0),
      );
    });
  const added = (mask, index) => {
    if (!mask) return 0;
    const value = mask.values[index % mask.values.length]; // a 2-D mask repeats
    return mask.dtype === "BOOL" ? (value ? -Infinity : 0) : value;
  };
  const attention = (rows) => {
    const heads = linear(rows, "self_attn.in_proj_").map((row) =>
      range(3 * config.nhead).map((n) => row.slice(n * size, (n + 1) * size)),
    );
    const mixed = rows.map((_, token) => {
      const [b, query] = [Math.floor(token / length), token % length];
      const sequence = heads.slice(b * length, (b + 1) * length);
      return range(config.nhead).flatMap((h) => {
        const scores = sequence.map((other, key) => {
          const mask =
            added(arrays.src_mask, ((b * config.nhead + h) * length + query) * length + key) +
            added(arrays.src_key_padding_mask, b * length + key) +
            (config.is_causal && key > query ? -Infinity : 0);
          if (mask === -Infinity) return mask; // a blocked key may hold NaN
          return dot(heads[token][h], other[config.nhead + h]) / Math.sqrt(size) + mask;
        });
        const peak = Math.max(-Number.MAX_VALUE, ...scores);
        const weights = scores.map((score) => Math.exp(score - peak));
        const total = sum(weights) || 1; // a query with no key attends to nothing
        const values = sequence.map((other) => other[2 * config.nhead + h]);
        return range(size).map((i) => sum(weights.map((w, key) => w && w * values[key][i])) / total);
      });
    });
    return linear(mixed, "self_attn.out_proj.");
  };
  const activation = config.activation === "gelu" ? (z) => z * normalCdf(z) : (z) => Math.max(z, 0);
  const feedForward = (rows) =>
    linear(linear(rows, "linear1.").map((row) => row.map(activation)), "linear2.");
  const sublayer = (rows, block, name) => {
    const branch = block(config.norm_first ? norm(rows, name) : rows);
    const summed = rows.map((row, i) => add(row, branch[i]));
    return config.norm_first ? summed : norm(summed, name);
  };
  return [arrays.x.shape, sublayer(sublayer(rowsOf(arrays.x), attention, "norm1"), feedForward, "norm2")];
}

function dense({ config, arrays }) {
  const [parities, components] = arrays.x.shape.slice(-3);
  const rows = rowsOf(arrays.x).map((row, n) => {
    const degree = Math.floor(Math.sqrt(n % components));
    const odd = parities === 2 ? Math.floor(n / components) % 2 : degree % 2;
    const block = `params.${degree}${odd ? "-" : "+"}`;
    const kernel = arrays[`${block}.kernel`].values;
    const bias = arrays[`${block}.bias`]?.values; // only 0+ has one
    return range(config.features).map(
      (out) => sum(row.map((value, i) => value * kernel[i * config.features + out])) + (bias?.[out] ?? 0),
    );
  });
  return [[...arrays.x.shape.slice(0, -1), config.features], rows];
}

const FUNCTIONS = { encoder_forward: encoder, dense_forward: dense };
const limits = { dtype: ["float32", "float64"] };
console.log("ready", JSON.stringify({ protocol: 1, functions: Object.keys(FUNCTIONS), limits }));

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const [name, casePath, resultPath] = line.split("\t");
  try {
    const given = readCase(casePath);
    writeResult(resultPath, given.arrays.x.dtype, ...FUNCTIONS[name](given));
    console.log("ok");
  } catch (error) {
    console.log("error", String(error).replaceAll("\n", " "));
  }
});
