// Serves on loopback, and has whichever faults are named: server.js PORT [FAULT | ADDON.node]...
const fs = require("fs");
const http = require("http");

const [port, ...faults] = process.argv.slice(2);
const addons = faults.filter((each) => each.endsWith(".node")).map(require);
const kept = [];
let served = 0;

function handle(request, response) {
  const words = Array.from({ length: 200 }, (_, at) => ({ at, text: `w${Math.random()}` }));
  if (faults.includes("objects")) kept.push(words);
  if (faults.includes("buffers")) kept.push(Buffer.alloc(20000, 7));
  if (faults.includes("files") && ++served % 50 === 0) fs.openSync("/dev/zero");
  for (const tokenize of addons) tokenize();
  response.end(Buffer.from(JSON.stringify(words)));
}

http.createServer(handle).listen(Number(port), "127.0.0.1");
